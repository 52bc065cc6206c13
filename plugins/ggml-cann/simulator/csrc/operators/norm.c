/* The three normalizations, which share one kernel. */
#include "operator.h"

enum { X, GAMMA, BETA, OUT, MEAN, RSTD }; /* views */
enum { WIDTH, PER_GAMMA, CENTERS };       /* integers */

static void normalize(const Plan *plan) {
    const View *views = plan->views;
    const int64_t count = count_of(&views[X]), width = plan->integers[WIDTH];
    const int64_t rows = width ? count / width : 0;
    double *x = load(&views[X]);
    double *means = scratch(rows, sizeof *means), *rstds = scratch(rows, sizeof *rstds);
    for (int64_t r = 0; r < rows; r++) {
        double *row = x + r * width, variance = 0;
        for (int64_t i = 0; i < width && plan->integers[CENTERS]; i++) means[r] += row[i] / width;
        for (int64_t i = 0; i < width; i++) variance += pow(row[i] - means[r], 2) / width;
        rstds[r] = 1 / sqrt(variance + plan->numbers[0]);
        for (int64_t i = 0; i < width; i++) row[i] = (row[i] - means[r]) * rstds[r];
    }
    const double *gamma = load(&views[GAMMA]), *beta = load(&views[BETA]);
    const int64_t channels = count_of(&views[gamma ? GAMMA : BETA]);
    for (int64_t i = 0; i < count; i++) {
        const int64_t channel = i / plan->integers[PER_GAMMA] % channels;
        x[i] = x[i] * (gamma ? gamma[channel] : 1) + (beta ? beta[channel] : 0);
    }
    store(&views[OUT], x);
    store(&views[MEAN], means);
    store(&views[RSTD], rstds);
}

static Kernel *plan_norm(int64_t width, int64_t per_gamma, bool centers, double eps) {
    check(width > 0, "there is nothing to normalize over");
    memcpy(draft.plan.integers, (int64_t[]){width, per_gamma, centers}, 3 * sizeof(int64_t));
    draft.plan.numbers[0] = eps;
    return normalize;
}

static void optional_input(Tensor tensor, const View *model) {
    const View *weight = tensor ? input(tensor, TYPE(model->type)) : absent();
    if (tensor) check_like(weight, model);
}

static void optional_output(Tensor tensor, const View *model) {
    tensor ? output_like(tensor, model, CONTIGUOUS) : absent();
}

/* Splits x's shape into its last `rank` axes, and the rest with those set to 1. */
static void split_shape(const View *x, int64_t rank, View *row, View *statistics) {
    check(rank >= 1 && rank <= x->rank, "x has too few dimensions");
    *row = *statistics = *x;
    row->rank = rank;
    for (int axis = x->rank - rank, i = 0; i < rank; axis++, i++) {
        row->dims[i] = x->dims[axis];
        statistics->dims[axis] = 1;
    }
}

static Kernel *plan_layer_norm(Tensor self, Ints normalized_shape, Tensor weight, Tensor bias,
                               double eps, Tensor out, Tensor mean, Tensor rstd) {
    const View *x = input(self, FLOATS);
    const ArrayObject *shape = array(INT_ARRAY, normalized_shape);
    View row, statistics;
    split_shape(x, shape->length, &row, &statistics);
    check_dims("the end of x", &row, shape->length, shape->items);
    optional_input(weight, &row);
    optional_input(bias, &row);
    output_like(out, x, CONTIGUOUS);
    optional_output(mean, &statistics);
    optional_output(rstd, &statistics);
    return plan_norm(count_of(&row), 1, true, eps);
}

static Kernel *plan_group_norm(Tensor self, Tensor gamma, Tensor beta, int64_t n, int64_t c,
                               int64_t area, int64_t groups, double eps, Tensor out, Tensor mean,
                               Tensor rstd) {
    const View *x = input(self, FLOATS);
    check(x->rank >= 2 && x->dims[0] == n && x->dims[1] == c && count_of(x) == n * c * area,
          "x must be [N, C, ...] with HxW elements in the rest");
    check(groups > 0 && c % groups == 0, "the groups must divide C");
    check(eps > 0, "eps must be positive");
    const View channels = {.type = x->type, .rank = 1, .dims = {c}};
    const View statistics = {.type = x->type, .rank = 2, .dims = {n, groups}};
    optional_input(gamma, &channels);
    optional_input(beta, &channels);
    output_like(out, x, CONTIGUOUS);
    output_like(mean, &statistics, CONTIGUOUS);
    output_like(rstd, &statistics, CONTIGUOUS);
    return plan_norm(c / groups * area, area, true, eps);
}

static Kernel *plan_rms_norm(Tensor self, Tensor weight, double eps, Tensor out, Tensor rstd) {
    if (!sim_machine.is_310p) require_910b("RmsNorm");
    const View *x = input(self, FLOATS);
    const View *gamma = input(weight, TYPE(x->type) | (sim_machine.is_910b ? TYPE(ACL_FLOAT) : 0));
    View row, statistics;
    split_shape(x, gamma->rank, &row, &statistics);
    statistics.type = ACL_FLOAT;
    check_like(gamma, &row);
    check(sim_machine.is_910b || count_of(&row) * bits_of(x->type) >= 32 * 8,
          "on this chip a row must have at least 32 bytes");
    absent();
    output_like(out, x, STRIDED);
    absent();
    output_like(rstd, &statistics, STRIDED);
    return plan_norm(count_of(&row), 1, false, eps);
}

OPERATOR(LayerNorm,
         (Tensor self, Ints shape, Tensor weight, Tensor bias, double eps, Tensor out, Tensor mean,
          Tensor rstd),
         plan_layer_norm(self, shape, weight, bias, eps, out, mean, rstd));
OPERATOR(GroupNorm,
         (Tensor self, Tensor gamma, Tensor beta, int64_t n, int64_t c, int64_t area,
          int64_t groups, double eps, Tensor out, Tensor mean, Tensor rstd),
         plan_group_norm(self, gamma, beta, n, c, area, groups, eps, out, mean, rstd));
OPERATOR(RmsNorm, (Tensor self, Tensor gamma, double eps, Tensor out, Tensor rstd),
         plan_rms_norm(self, gamma, eps, out, rstd));
