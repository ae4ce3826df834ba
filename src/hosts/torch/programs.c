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
static fr_status run(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    (void)op, (void)count;
    held_program *held = unbox_pointer((boxed)in[0].integer);
    const fr_tensors given = in[1].tensors;
    fr_tensor *inputs = fr_scratch(ctx, given.size + held->weight_count, sizeof *inputs);
    if (!inputs) return FR_ERROR;
    out[0] = out[1] = (fr_value){.tensor = {0}};
    for (int64_t i = 0; i < given.size; i++) inputs[i] = given.data[i];
    for (int64_t i = 0; i < held->weight_count; i++)
        if (read_tensor(held->weights[i], false, &inputs[given.size + i])) return FR_OK;
    fr_instance *instance = atomic_exchange(&held->idle, NULL);
    if (!instance && !(instance = fr_instance_new(ctx, held->image, 0))) return FR_ERROR;
    out[1].boolean =
        fr_instance_run(ctx, instance, in[2].ints, (fr_tensors){inputs, given.size + held->weight_count},
                        &out[0].tensors) == FR_OK;
    fr_instance_free(atomic_exchange(&held->idle, instance));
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
