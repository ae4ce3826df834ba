/* The engine's step for a model in PyTorch. Python runs a step that no bound program is for, and binds the
 * program that served it, so that the steps after it need no Python. */
#include "bridge.h"

static fr_status try_program(fr_batch *b, const fr_bound_program *bound, int64_t vocabulary) {
    fr_tensor *inputs = fr_scratch(b->ctx, bound->input_count, sizeof *inputs);
    int64_t *numbers = inputs ? fr_scratch(b->ctx, bound->number_count, sizeof *numbers) : NULL;
    if (!numbers) return FR_ERROR;
    fr_named_tensor arguments[FR_BATCH_ARGUMENTS];
    int64_t sizes[FR_BATCH_ARGUMENTS][2], strides[FR_BATCH_ARGUMENTS][2];
    fr_batch_arguments(b, arguments, sizes);
    for (int64_t i = 0; i < bound->input_count; i++) {
        const int64_t place = bound->arguments[i];
        inputs[i] = place < 0 ? bound->inputs[i] : arguments[place].tensor;
        if (place < 0) continue;
        strides[place][0] = sizes[place][1], strides[place][1] = 1;
        inputs[i].strides = strides[place];
    }
    for (int64_t i = 0; i < bound->number_count; i++) {
        const int64_t number = bound->numbers[i];
        numbers[i] = number >= 0 ? number : sizes[~number / 2][~number % 2];
    }
    fr_tensors results = {0};
    FR_TRY(run_held(b->ctx, bound->program, (fr_tensors){inputs, bound->input_count},
                    (fr_ints){numbers, bound->number_count}, &results));
    if (results.size == 1 && results.data->dtype == FR_FLOAT32 && fr_is_contiguous(results.data) &&
        fr_numel(results.data) == b->wanted_count * vocabulary)
        b->logits = results.data->data;
    return FR_OK;
}

fr_status fr_torch_step(fr_batch *b) {
    const fr_torch_decoder *decoder = b->data;
    for (int64_t i = 0; i < decoder->program_count; i++) {
        if (try_program(b, &decoder->programs[i], decoder->vocabulary) == FR_OK && b->logits) return FR_OK;
        if ((failed_in_python = fr_failure_of(b->ctx).kind == FR_FAILURE_HOST)) return FR_ERROR;
        fr_context_clear(b->ctx);
    }
    if (decoder->in_python(b) == FR_OK) return FR_OK;
    if (*fr_error(b->ctx)) return FR_ERROR;
    fr_fail(b->ctx, "a step was interrupted");
    return fr_classify(b->ctx, FR_FAILURE_HOST, NULL);
}
