/* An operator as ONNX Runtime's custom one. It takes and gives any tensors, since its contract checks them.
 */
#include "../node/node.h"
#include "ort.h"

#include <stdlib.h>

typedef struct kernel {
    const ort_op *of;
    char arguments[];
} kernel;

typedef struct call {
    const ort_api *api;
    void *context;
} call;

static _Thread_local const call *current; /* NULL within a loop, since the pool cannot nest them */

fr_status checked(fr_context *ctx, const ort_api *api, void *status) {
    if (!status) return FR_OK;
    fr_fail(ctx, "%s", api->GetErrorMessage(status));
    api->ReleaseStatus(status);
    return FR_ERROR;
}

/* A session does not tell the size of its pool. With fewer threads than parts, each takes several. */
static int threads(void) { return current ? fr_standalone_threads(0) : 1; }

typedef struct loop {
    void (*run)(void *data, int worker);
    void *data;
} loop;

static void run_part(void *data, size_t part) {
    const loop *l = data;
    l->run(l->data, (int)part);
}

static void parallel(int workers, void (*run)(void *data, int worker), void *data) {
    const call *c = current;
    current = NULL;
    void *status =
        c ? c->api->KernelContext_ParallelFor(c->context, run_part, (size_t)workers, 0, &(loop){run, data})
          : NULL;
    for (int worker = 0; (!c || status) && worker < workers; worker++) run(data, worker);
    if (status) c->api->ReleaseStatus(status);
    current = c;
}

static fr_dtype dtype_of(int number) {
    switch (number) {
#define CASE(ours, theirs, value)                                                                            \
    case value: return FR_##ours;
        ORT_DTYPES(CASE)
    default: return FR_NO_DTYPE;
    }
}

static fr_status read_shape(fr_context *ctx, const ort_api *api, const void *shape, fr_tensor *t) {
    int dtype;
    size_t rank;
    FR_TRY(checked(ctx, api, api->GetTensorElementType(shape, &dtype)));
    FR_TRY(checked(ctx, api, api->GetDimensionsCount(shape, &rank)));
    int64_t *sizes = fr_scratch(ctx, (int64_t)rank, sizeof *sizes);
    *t = (fr_tensor){NULL, dtype_of(dtype), (int32_t)rank, sizes, NULL, {FR_DEVICE_CPU, -1}, NULL};
    return sizes ? checked(ctx, api, api->GetDimensions(shape, sizes, rank)) : FR_ERROR;
}

static fr_status read_value(fr_context *ctx, const ort_api *api, void *value, fr_tensor *t) {
    void *shape;
    if (!value) return fr_fail(ctx, "a node of a Ferrule operator must not leave out an input or an output");
    FR_TRY(checked(ctx, api, api->GetTensorTypeAndShape(value, &shape)));
    const fr_status status = read_shape(ctx, api, shape, t);
    api->ReleaseTensorTypeAndShapeInfo(shape);
    return status == FR_OK ? checked(ctx, api, api->GetTensorMutableData(value, &t->data)) : status;
}

static fr_status output(fr_context *ctx, void *graph, int64_t index, fr_tensor *t) {
    const call *c = graph;
    void *value = NULL;
    FR_TRY(checked(
        ctx, c->api,
        c->api->KernelContext_GetOutput(c->context, (size_t)index, t->sizes, (size_t)t->rank, &value)));
    return read_value(ctx, c->api, value, t);
}

static fr_status execute(fr_context *ctx, const kernel *k, call *c) {
    size_t count, outputs;
    FR_TRY(checked(ctx, c->api, c->api->KernelContext_GetInputCount(c->context, &count)));
    FR_TRY(checked(ctx, c->api, c->api->KernelContext_GetOutputCount(c->context, &outputs)));
    fr_tensor *inputs = fr_scratch(ctx, (int64_t)count, sizeof *inputs);
    if (!inputs) return FR_ERROR;
    for (size_t i = 0; i < count; i++) {
        void *value = NULL;
        FR_TRY(checked(ctx, c->api, c->api->KernelContext_GetInput(c->context, i, &value)));
        FR_TRY(read_value(ctx, c->api, value, &inputs[i]));
    }
    return run_node(ctx,
                    &(node){k->of->op, k->arguments, {inputs, (int64_t)count}, (int64_t)outputs, output, c});
}

static void *compute(void *self, void *context) {
    const kernel *k = self;
    call c = {k->of->api, context};
    fr_host host = *fr_standalone_host();
    host.threads = threads, host.parallel = parallel;
    fr_context_storage storage;
    fr_context *ctx = fr_context_init(&storage, &host);
    current = &c;
    void *status = execute(ctx, k, &c) == FR_OK ? NULL : c.api->CreateStatus(ORT_STATUS_FAIL, fr_error(ctx));
    current = NULL;
    fr_context_clear(ctx);
    return status;
}

static void *create(const ort_op *op, const void *table, const void *info, void **made) {
    (void)table;
    size_t size = 0;
    void *status = op->api->KernelInfoGetAttribute_string(info, "arguments", NULL, &size);
    if (status) return status;
    kernel *k = calloc(1, sizeof *k + size + 1);
    if (!k) return op->api->CreateStatus(ORT_STATUS_FAIL, "out of memory for a node's arguments");
    k->of = op;
    if ((status = op->api->KernelInfoGetAttribute_string(info, "arguments", k->arguments, &size)))
        free(k);
    else
        *made = k;
    return status;
}

#define CONSTANT(type, name, value, ...)                                                                     \
    static type name(__VA_ARGS__) { return value; }
#define UNUSED __attribute__((unused))
CONSTANT(const char *, name_of, op->op->label, const ort_op *op)
CONSTANT(const char *, on_the_cpu, NULL, UNUSED const ort_op *op)
CONSTANT(size_t, one_list, 1, UNUSED const ort_op *op)
CONSTANT(int, zero, 0, UNUSED const ort_op *op)
CONSTANT(int, one, 1, UNUSED const ort_op *op)
CONSTANT(int, any_dtype, ORT_ANY_DTYPE, UNUSED const ort_op *op, UNUSED size_t index)
CONSTANT(int, variadic, ORT_VARIADIC, UNUSED const ort_op *op, UNUSED size_t index)
CONSTANT(int, default_memory, ORT_DEFAULT_MEMORY, UNUSED const ort_op *op, UNUSED size_t index)

ort_op describe_op(const ort_api *api, const fr_op *op) {
    return (ort_op){
        .version = ORT_VERSION,
        .GetName = name_of,
        .GetExecutionProviderType = on_the_cpu,
        .GetInputType = any_dtype,
        .GetInputTypeCount = one_list,
        .GetOutputType = any_dtype,
        .GetOutputTypeCount = one_list,
        .KernelDestroy = free,
        .GetInputCharacteristic = variadic,
        .GetOutputCharacteristic = variadic,
        .GetInputMemoryType = default_memory,
        .GetVariadicInputMinArity = zero,
        .GetVariadicInputHomogeneity = zero,
        .GetVariadicOutputMinArity = one,
        .GetVariadicOutputHomogeneity = zero,
        .CreateKernelV2 = create,
        .KernelComputeV2 = compute,
        .GetStartVersion = one,
        .GetEndVersion = one,
        .op = op,
        .api = api,
    };
}
