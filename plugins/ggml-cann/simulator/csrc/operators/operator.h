/* The two phases. Phase 1 runs a planning function, which checks the arguments and collects
   them, in order, in `draft`. Phase 2 queues that plan, and its kernel runs when it is awaited. */
#pragma once

#include "view.h"

enum { MAX_TENSORS = 64, MAX_DESCRIPTORS = 80 };

typedef Handle Tensor, Scalar, Ints, Tensors;

typedef struct {
    Object object;
    View view;
} TensorObject;

typedef struct {
    Object object;
    aclDataType type;
    double value;
} ScalarObject;

/* An array of integers, of booleans or of tensor handles. */
typedef struct {
    Object object;
    int64_t length, items[];
} ArrayObject;

typedef struct Plan Plan;
typedef void Kernel(const Plan *plan);
typedef double Formula(double x, double y, const double *numbers);

struct Plan {
    const char *name;
    Kernel *kernel;
    Formula *formula;
    aclDataType type; /* what results are rounded to before they are stored */
    double numbers[3];
    int64_t integers[MAX_RANK];
    int count;
    View views[MAX_TENSORS]; /* last, so that a queued plan can leave off the unused ones */
};

typedef struct {
    Object object;
    bool repeatable;
    const char *late_refusal; /* a fault in the arguments that only phase 2 reports */
    uint64_t workspace_size;
    int descriptor_count;
    Object descriptors[MAX_DESCRIPTORS];
    Plan plan;
} Executor;

extern Executor draft;

typedef enum { STRIDED, CONTIGUOUS } Layout;

/* Each of these adds a view to the plan; the caller may rearrange it. */
View *input(Tensor tensor, unsigned types);
View *output(Tensor tensor, unsigned types, Layout layout);
View *absent(void);
View *output_like(Tensor tensor, const View *model, Layout layout);

const ScalarObject *scalar(Scalar handle);
const ArrayObject *array(Kind kind, Handle handle);
const int64_t *ints(Ints handle, int length);
void require_910b(const char *what);

typedef enum { AS_IS, HF32, F16 } Precision;
/* What a matrix unit does to operands of this type under a cubeMathType. */
Precision cube_precision(aclDataType type, int8_t math_type);
float lowered(Precision precision, float value);

void begin_plan(const char *name, const uint64_t *workspace_size, const Handle *executor);
aclnnStatus finish_plan(Kernel *kernel, uint64_t *workspace_size, Handle *executor);
aclnnStatus launch(const char *name, void *workspace, uint64_t size, Handle executor,
                   Handle stream);
bool is_missing(const char *bracketed_name);

#define UNWRAP(...) __VA_ARGS__

/* The loader asks an indirect function for its address, which lets an operator go missing. */
#define EXPORT_UNLESS_MISSING(Name, symbol, function)                                              \
    static __typeof__(function) *find_##function(void) {                                           \
        return is_missing("<" #Name ">") ? NULL : function;                                        \
    }                                                                                              \
    API __typeof__(function) symbol __attribute__((ifunc("find_" #function)))

/* Defines aclnn<Name>GetWorkspaceSize and aclnn<Name>. `planning` gives the kernel. */
#define OPERATOR(Name, parameters, planning)                                                       \
    static aclnnStatus phase1_##Name(UNWRAP parameters, uint64_t *bytes, Handle *executor) {       \
        ENTER_AS("aclnn" #Name "GetWorkspaceSize", ON_DEVICE, sim_leave());                        \
        begin_plan("aclnn" #Name, bytes, executor);                                                \
        return finish_plan(planning, bytes, executor);                                             \
    }                                                                                              \
    static aclnnStatus phase2_##Name(void *space, uint64_t size, Handle executor, Handle stream) { \
        return launch("aclnn" #Name, space, size, executor, stream);                               \
    }                                                                                              \
    EXPORT_UNLESS_MISSING(Name, aclnn##Name##GetWorkspaceSize, phase1_##Name);                     \
    EXPORT_UNLESS_MISSING(Name, aclnn##Name, phase2_##Name)
