#include "driver.h"
#include "toy.h"

static float *floats(const fr_tensor *t) { return toy_translate(t->data); }

static fr_tensor as_host_tensor(fr_tensor t) {
    if (t.device.type != FR_DEVICE_CPU) t.data = toy_translate(t.data);
    t.device.type = FR_DEVICE_CPU;
    t.handle = NULL;
    return t;
}

/* To the device, from it or within it. PyTorch ignores the result. */
fr_status aten__copy_from_kernel(fr_context *ctx, const aten__copy_from_args *a) {
    const fr_tensor from = as_host_tensor(a->self), to = as_host_tensor(a->dst);
    FR_TRY(fr_copy(ctx, &to, &from));
    return fr_allocate_result(ctx, 0, FR_UINT8, FR_INTS(0)) ? FR_OK : FR_ERROR;
}

fr_status aten__local_scalar_dense_kernel(fr_context *ctx, const aten__local_scalar_dense_args *a) {
    if (a->self.dtype != FR_FLOAT32) return fr_fail(ctx, "the toy device reads only float32");
    fr_result(ctx, 0)->scalar = (fr_scalar){.dtype = FR_FLOAT64, .real = *floats(&a->self)};
    return FR_OK;
}

fr_status aten_fill__Scalar_kernel(fr_context *ctx, const aten_fill__Scalar_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < fr_numel(&a->self); i++) floats(&a->self)[i] = (float)a->value.real;
    return FR_OK;
}

fr_status aten_add_out_kernel(fr_context *ctx, const aten_add_out_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < fr_numel(&a->out); i++)
        floats(&a->out)[i] = floats(&a->self)[i] + (float)a->alpha.real * floats(&a->other)[i];
    return FR_OK;
}

static float dot(const float *x, const float *y, int64_t y_step, int64_t count) {
    float sum = 0;
    for (int64_t k = 0; k < count; k++) sum += x[k] * y[k * y_step];
    return sum;
}

fr_status aten_mm_out_kernel(fr_context *ctx, const aten_mm_out_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->M * a->N; i++)
        floats(&a->out)[i] = dot(floats(&a->self) + i / a->N * a->K, floats(&a->mat2) + i % a->N, a->N, a->K);
    return FR_OK;
}

fr_status aten_linear_kernel(fr_context *ctx, const aten_linear_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < a->M * a->N; i++)
        floats(&a->out)[i] =
            dot(floats(&a->input) + i / a->N * a->K, floats(&a->weight) + i % a->N * a->K, 1, a->K) +
            (fr_present(&a->bias) ? floats(&a->bias)[i % a->N] : 0);
    return FR_OK;
}

fr_status aten_relu_kernel(fr_context *ctx, const aten_relu_args *a) {
    (void)ctx;
    const float *x = floats(&a->self);
    for (int64_t i = 0; i < fr_numel(&a->out); i++) floats(&a->out)[i] = x[i] < 0 ? 0 : x[i];
    return FR_OK;
}

fr_status aten_threshold_backward_kernel(fr_context *ctx, const aten_threshold_backward_args *a) {
    (void)ctx;
    for (int64_t i = 0; i < fr_numel(&a->out); i++)
        floats(&a->out)[i] = floats(&a->self)[i] <= a->threshold.real ? 0 : floats(&a->grad_output)[i];
    return FR_OK;
}

fr_status aten_mse_loss_kernel(fr_context *ctx, const aten_mse_loss_args *a) {
    (void)ctx;
    const float *x = floats(&a->self), *target = floats(&a->target);
    double sum = 0;
    for (int64_t i = 0; i < fr_numel(&a->self); i++) sum += (x[i] - target[i]) * (x[i] - target[i]);
    *floats(&a->out) = (float)(sum / (double)fr_numel(&a->self));
    return FR_OK;
}

fr_status aten_mse_loss_backward_kernel(fr_context *ctx, const aten_mse_loss_backward_args *a) {
    (void)ctx;
    const float factor = 2 * *floats(&a->grad_output) / (float)fr_numel(&a->self);
    for (int64_t i = 0; i < fr_numel(&a->out); i++)
        floats(&a->out)[i] = factor * (floats(&a->self)[i] - floats(&a->target)[i]);
    return FR_OK;
}
