/* Runs a program for Python, as the operator run(int program, Tensor[] inputs, int[] numbers). */
#include "bridge.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct held_program {
    fr_image *image;
    fr_instance *_Atomic idle; /* a thread that finds none makes its own */
    int64_t weight_count;
    void *weights[];
} held_program;

static const fr_param ARGUMENTS[] = {
    {.name = "program", .type = "i"}, {.name = "inputs", .type = "[T"}, {.name = "numbers", .type = "[i"}};
static const fr_param RESULTS[] = {{.name = "results", .type = "[T", .argument = -1},
                                   {.name = "applies", .type = "b", .argument = -1}};
static const fr_op RUN = {
    .label = "a program", .arguments = ARGUMENTS, .results = RESULTS, .argument_count = 3, .result_count = 2};

static void release(fr_image *image, void *const *weights, int64_t count) {
    for (int64_t i = 0; i < count; i++) shim.aoti_torch_delete_tensor_object(weights[i]);
    fr_image_free(image);
}

void *fr_torch_hold_program(fr_image *image, void *const *weights, int64_t count) {
    held_program *held = malloc(sizeof *held + (size_t)count * sizeof *weights);
    if (!held) {
        release(image, weights, count);
        return NULL;
    }
    held->image = image, held->weight_count = count;
    atomic_init(&held->idle, NULL);
    for (int64_t i = 0; i < count; i++) held->weights[i] = weights[i];
    return held;
}

void fr_torch_drop_program(void *program) {
    held_program *held = program;
    fr_instance_free(held->idle);
    release(held->image, held->weights, held->weight_count);
    free(held);
}

/* A weight is read again for each run, since its tensor may have been given other memory. If one no longer
 * fits the program, the program does not apply. */
fr_status run_held(fr_context *ctx, void *program, fr_tensors given, fr_ints numbers, fr_tensors *results) {
    held_program *held = program;
    fr_tensor *inputs = fr_scratch(ctx, given.size + held->weight_count, sizeof *inputs);
    if (!inputs) return FR_ERROR;
    for (int64_t i = 0; i < given.size; i++) inputs[i] = given.data[i];
    for (int64_t i = 0; i < held->weight_count; i++) {
        const char *problem = read_tensor(held->weights[i], false, &inputs[given.size + i]);
        if (!problem) continue;
        fr_fail(ctx, "a weight %s", problem);
        return fr_classify(ctx, FR_FAILURE_CONDITION, NULL);
    }
    fr_instance *instance = atomic_exchange(&held->idle, NULL);
    if (!instance && !(instance = fr_instance_new(ctx, held->image, 0))) return FR_ERROR;
    const fr_status status = fr_instance_run(ctx, instance, numbers,
                                             (fr_tensors){inputs, given.size + held->weight_count}, results);
    fr_instance_free(atomic_exchange(&held->idle, instance));
    return status;
}

static fr_status run(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    (void)op, (void)count;
    out[0] = out[1] = (fr_value){.tensor = {0}};
    out[1].boolean = run_held(ctx, unbox_pointer((boxed)in[0].integer), in[1].tensors, in[2].ints,
                              &out[0].tensors) == FR_OK;
    const fr_failure why = fr_failure_of(ctx);
    return out[1].boolean || why.kind == FR_FAILURE_CONDITION ||
                   (why.kind == FR_FAILURE_PATTERN && !why.subject)
               ? FR_OK
               : FR_ERROR;
}

void run_program(boxed *stack, uint64_t arguments, uint64_t results) {
    (void)arguments, (void)results;
    run_boxed(stack, &torch_host, &RUN, run);
}
