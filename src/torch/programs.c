/* Runs a program for Python, as the operator run(int program, Tensor[] inputs, int[] numbers) -> Tensor[]. */
#include "bridge.h"

static const fr_param ARGUMENTS[] = {
    {.name = "program", .type = "i"}, {.name = "inputs", .type = "[T"}, {.name = "numbers", .type = "[i"}};
static const fr_param RESULTS[] = {{.name = "results", .type = "[T", .argument = -1}};
static const fr_op RUN = {
    .label = "a program", .arguments = ARGUMENTS, .results = RESULTS, .argument_count = 3, .result_count = 1};

/* A weight is read again for each run, since its tensor may have been given other memory. One that no longer
 * fits the program gives no results, which the caller takes as a sign to capture again. */
static fr_status run(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    (void)op, (void)count;
    const held_program *held = unbox_pointer((boxed)in[0].integer);
    const fr_program *p = &held->program;
    const fr_tensors given = in[1].tensors;
    if (given.size + held->weight_count != p->input_count || in[2].ints.size != p->number_count)
        return fr_fail(ctx, "a program takes %lld tensors and %lld numbers",
                       (long long)(p->input_count - held->weight_count), (long long)p->number_count);
    fr_tensor *inputs = fr_scratch(ctx, p->input_count + p->result_count, sizeof *inputs);
    if (!inputs) return FR_ERROR;
    fr_tensor *results = inputs + p->input_count;
    *out = (fr_value){.tensors = {results, 0}};
    for (int64_t i = 0; i < given.size; i++) inputs[i] = given.data[i];
    for (int64_t i = 0; i < held->weight_count; i++)
        if (read_tensor(held->weights[i], false, &inputs[given.size + i])) return FR_OK;
    if (fr_run_program(ctx, p, in[2].ints.data, inputs, results) == FR_OK) {
        out->tensors.size = p->result_count;
        return FR_OK;
    }
    return fr_failure_of(ctx).kind == FR_FAILURE_PATTERN && !fr_failure_of(ctx).subject ? FR_OK : FR_ERROR;
}

void run_program(boxed *stack, uint64_t arguments, uint64_t results) {
    (void)arguments, (void)results;
    run_boxed(stack, &torch_host, &RUN, run);
}

void fr_torch_release(void *handle) { shim.aoti_torch_delete_tensor_object(handle); }
