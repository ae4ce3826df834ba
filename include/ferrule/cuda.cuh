/* For CUDA kernels: launches that report their errors, and clauses on elements that the device checks. */
#ifndef FERRULE_CUDA_CUH
#define FERRULE_CUDA_CUH

#include <cuda_runtime.h>
#include <ferrule/kernel.h>

static inline cudaStream_t fr_stream(const fr_context *ctx) { return (cudaStream_t)ctx->stream; }

static inline fr_status fr_cuda_status(fr_context *ctx, const char *what, cudaError_t error) {
    if (error == cudaSuccess) return FR_OK;
    return fr_fail(ctx, "%s failed with %s: %s", what, cudaGetErrorName(error), cudaGetErrorString(error));
}

/* Gives the status of a call to the CUDA runtime: FR_TRY(FR_CUDA(ctx, cudaMemsetAsync(...))). */
#define FR_CUDA(ctx, ...) fr_cuda_status(ctx, #__VA_ARGS__, __VA_ARGS__)

/* Launches on the call's stream, and gives a status. A kernel whose name has a comma goes in parentheses. */
/* clang-format off */
#define FR_LAUNCH(ctx, kernel, grid, block, shared_bytes, ...)                                               \
    (kernel<<<grid, block, shared_bytes, fr_stream(ctx)>>>(__VA_ARGS__),                                     \
     fr_cuda_status(ctx, "the launch of " #kernel, cudaGetLastError()))
/* clang-format on */

/* With `element_check: NoCheck`, a kernel checks elements as it reads them, and gets one of these by value.
 */
typedef struct fr_reporter {
    fr_report *report;
    const char *label, *clause; /* on the host; the device only passes them back */
} fr_reporter;

static inline fr_status fr_allocate_report(fr_context *ctx, void *memory) {
    /* This is safe while a graph is captured, though CUDA's default mode assumes otherwise. */
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t error = cudaHostAlloc((void **)memory, sizeof(fr_report), cudaHostAllocMapped);
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (error == cudaSuccess) **(fr_report **)memory = fr_report();
    return fr_cuda_status(ctx, "cudaHostAlloc", error);
}

/* `clause` must be a string literal. */
static inline fr_status fr_reporter_for(fr_context *ctx, const char *clause, fr_reporter *reporter) {
    static const fr_state state = {sizeof(fr_report *), fr_allocate_report, false, NULL};
    fr_report **report = (fr_report **)fr_device_state(ctx, &state);
    if (!report) return FR_ERROR;
    reporter->report = *report;
    reporter->label = ctx->services->watch(ctx, *report);
    reporter->clause = clause;
    return FR_OK;
}

/* The next call on a device, or ferrule.synchronize(), raises with the first element that was reported. */
static inline __device__ void fr_report_element(fr_reporter reporter, int64_t element, int64_t value) {
    volatile fr_report *report = reporter.report;
    if (atomicCAS(&reporter.report->progress, FR_REPORT_EMPTY, FR_REPORT_CLAIMED) != FR_REPORT_EMPTY) return;
    report->label = reporter.label;
    report->clause = reporter.clause;
    report->element = element;
    report->value = value;
    __threadfence_system();
    report->progress = FR_REPORT_FILED;
}

/* PTX's mma.sync.aligned.m16n8k8 on TF32, which the simulated device runs too: c += a * b, for a whole warp.
 * With g = lane / 4 and t = lane % 4, a lane holds
 *     a: (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)        b: (t, g), (t + 4, g)
 *     c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
 * The low 13 bits of a and b are ignored. It needs sm_80, and gives NaN before that. */
static __forceinline__ __device__ void fr_mma_tf32(float c[4], float a0, float a1, float a2, float a3,
                                                   float b0, float b1) {
#if defined(FR_SIMULATED)
    fr_sim_mma_tf32(c, a0, a1, a2, a3, b0, b1);
#elif __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
                 "{%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)),
                   "r"(__float_as_uint(a3)), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
#else
    c[0] = c[1] = c[2] = c[3] = __uint_as_float(0x7FC00000);
#endif
}

#endif
