#include "rows.h"

#include <math.h>

#include "simd.h"

int64_t read_integer(int64_t type, const void *source) {
    switch (type) {
    case GGP_I8:
        return *(const int8_t *)source;
    case GGP_I16:
        return *(const int16_t *)source;
    case GGP_I32:
        return *(const int32_t *)source;
    default:
        return *(const int64_t *)source;
    }
}

void write_integer(int64_t type, void *target, int64_t value) {
    memcpy(target, &value, (size_t)FORMATS[type].bytes); /* GGUF's hosts are little-endian */
}

static int64_t saturate(int64_t type, float value) {
    int64_t most = INT64_MAX >> (64 - 8 * FORMATS[type].bytes);
    if (isnan(value)) return 0;
    return value >= (float)most ? most : value < -(float)most ? -most - 1 : (int64_t)value;
}

void decode_strided(int64_t type, const void *source, int64_t stride, float *target,
                    int64_t count) {
    const block_format *format = &FORMATS[type];
    const char *from = source;
    int64_t i = 0;
    if (format->decode) {
        for (; i < count; i += format->size, from += stride) format->decode(from, target + i);
    } else if (type == GGP_F32 && stride == sizeof(float)) {
        memcpy(target, source, (size_t)count * sizeof(float));
    } else if (type == GGP_F32) {
        for (; i < count; i++) target[i] = *(const float *)(from + i * stride);
    } else if (type == GGP_F16) {
        for (; stride == sizeof(f16) && i + LANES <= count; i += LANES)
            vf_store(target + i, vf_load_f16((const f16 *)source + i));
        for (; i < count; i++) target[i] = f16_to_f32(*(const f16 *)(from + i * stride));
    } else if (type == GGP_BF16 && stride == sizeof(bf16)) {
        for (; i < count; i++) target[i] = bf16_to_f32(((const bf16 *)source)[i]);
    } else if (type == GGP_BF16) {
        for (; i < count; i++) target[i] = bf16_to_f32(*(const bf16 *)(from + i * stride));
    } else {
        for (; i < count; i++) target[i] = (float)read_integer(type, from + i * stride);
    }
}

void encode_strided(int64_t type, const float *source, void *target, int64_t stride,
                    int64_t count) {
    const block_format *format = &FORMATS[type];
    char *to = target;
    int64_t i = 0;
    if (format->encode) {
        for (; i < count; i += format->size, to += stride) format->encode(source + i, to);
    } else if (type == GGP_F32 && stride == sizeof(float)) {
        memcpy(target, source, (size_t)count * sizeof(float));
    } else if (type == GGP_F32) {
        for (; i < count; i++) *(float *)(to + i * stride) = source[i];
    } else if (type == GGP_F16) {
        for (; stride == sizeof(f16) && i + LANES <= count; i += LANES)
            vf_store_f16((f16 *)target + i, vf_load(source + i));
        for (; i < count; i++) *(f16 *)(to + i * stride) = f32_to_f16(source[i]);
    } else if (type == GGP_BF16) {
        for (; i < count; i++) *(bf16 *)(to + i * stride) = f32_to_bf16(source[i]);
    } else {
        for (; i < count; i++) write_integer(type, to + i * stride, saturate(type, source[i]));
    }
}
