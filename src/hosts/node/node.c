#include "node.h"

#include <string.h>

typedef struct run {
    fr_context *ctx;
    const node *n;
    int64_t outputs; /* that have been given out */
} run;

static fr_tensors tensors_of(const fr_value *value, const char *type) {
    if (value->absent || !strchr(type, FR_TYPE_TENSOR)) return (fr_tensors){NULL, 0};
    return *required(type) == FR_TYPE_LIST ? value->tensors : (fr_tensors){&value->tensor, 1};
}

/* The node's next output, with the dtype and sizes of `like`. */
static fr_status next_output(run *r, const char *name, const fr_tensor *like, fr_tensor *t) {
    const node *n = r->n;
    if (r->outputs == n->output_count)
        return fr_fail(r->ctx, "%s: the node has %lld outputs, and none for %s", n->op->label,
                       (long long)n->output_count, name);
    fr_tensor made = {NULL, like->dtype, like->rank, like->sizes, NULL, {FR_DEVICE_CPU, -1}, NULL};
    FR_TRY(n->output(r->ctx, n->graph, r->outputs++, &made));
    if (made.dtype != like->dtype)
        return fr_fail(r->ctx, "%s: %s has dtype %s, but the node's output has %s", n->op->label, name,
                       fr_dtype_name(like->dtype), fr_dtype_name(made.dtype));
    if (made.rank != like->rank ||
        (like->rank && memcmp(made.sizes, like->sizes, (size_t)like->rank * sizeof *like->sizes) != 0))
        return fr_fail(r->ctx, "%s: %s has other sizes than the node's output", n->op->label, name);
    int64_t *strides = fr_scratch(r->ctx, made.rank, sizeof *strides);
    if (!strides) return FR_ERROR;
    uint64_t stride = 1; /* an empty tensor's may overflow */
    for (int d = made.rank; d-- > 0; stride *= (uint64_t)fr_max(made.sizes[d], 1))
        strides[d] = (int64_t)(stride & INT64_MAX);
    made.strides = strides;
    *t = made;
    return FR_OK;
}

/* The kernel writes to the output, which is the input itself if the graph had no more use for that. */
static fr_status redirect_writes(run *r, const fr_value *in) {
    const fr_op *op = r->n->op;
    for (int i = 0; i < op->argument_count; i++) {
        const fr_param *p = &op->arguments[i];
        const fr_tensors list = p->flags & FR_PARAM_WRITTEN ? tensors_of(&in[i], p->type) : (fr_tensors){0};
        for (int64_t item = 0; item < list.size; item++) {
            fr_tensor *t = (fr_tensor *)&list.data[item], old = *t;
            if (!fr_present(t)) continue;
            FR_TRY(next_output(r, p->name, &old, t));
            if (t->data != old.data && fr_numel(t))
                memcpy(t->data, old.data, (size_t)(fr_numel(t) * fr_dtype_size(t->dtype)));
        }
    }
    return FR_OK;
}

/* Lays the results end to end, as fr_call_into takes them, and the outputs for them likewise. */
static fr_status find_places(run *r, const fr_value *out, fr_tensors *places) {
    const fr_op *op = r->n->op;
    int64_t most = op->result_count;
    for (int i = 0; i < op->result_count; i++) most += tensors_of(&out[i], op->results[i].type).size;
    fr_tensor *place = fr_scratch(r->ctx, most, sizeof *place);
    if (!(places->data = place)) return FR_ERROR;
    memset(place, 0, (size_t)most * sizeof *place);
    for (int i = 0; i < op->result_count; i++) {
        const fr_param *p = &op->results[i];
        const fr_tensors list = returns_argument(p) ? (fr_tensors){0} : tensors_of(&out[i], p->type);
        for (int64_t item = 0; item < list.size; item++)
            if (fr_present(&list.data[item])) FR_TRY(next_output(r, p->name, &list.data[item], &place[item]));
        place += *p->type == FR_TYPE_LIST ? list.size : fr_max(list.size, 1);
    }
    places->size = place - places->data;
    if (r->outputs == r->n->output_count) return FR_OK;
    return fr_fail(r->ctx, "%s: the node has %lld outputs, but the call gives %lld", op->label,
                   (long long)r->n->output_count, (long long)r->outputs);
}

static fr_status fill_places(const run *r, const fr_value *out, const fr_tensor *place) {
    const fr_op *op = r->n->op;
    for (int i = 0; i < op->result_count; i++) {
        const fr_param *p = &op->results[i];
        const fr_tensors list = returns_argument(p) ? (fr_tensors){0} : tensors_of(&out[i], p->type);
        for (int64_t item = 0; item < list.size; item++)
            if (fr_numel(&list.data[item]) && list.data[item].data != place[item].data)
                FR_TRY(fr_copy(r->ctx, &place[item], &list.data[item]));
        place += *p->type == FR_TYPE_LIST ? list.size : fr_max(list.size, 1);
    }
    return FR_OK;
}

static fr_status check_node(fr_context *ctx, const node *n, bool *is_described) {
    const fr_op *op = n->op;
    *is_described = !(op->flags & FR_OP_DATA_DEPENDENT);
    for (const fr_param *p = op->results; p && p < op->results + op->result_count; p++) {
        if (!strchr(p->type, FR_TYPE_TENSOR))
            return fr_fail(ctx, "%s: %s is not a tensor, so a node cannot give it", op->label, p->name);
        *is_described &= returns_argument(p) || ((p->flags & FR_PARAM_DESCRIBED) && p->argument < 0);
    }
    for (int64_t i = 0; i < n->inputs.size; i++) {
        const fr_tensor *t = &n->inputs.data[i];
        const char *problem = !t->dtype                        ? "has a dtype that Ferrule does not know"
                              : !fr_numel(t)                   ? NULL
                              : !t->data                       ? "has no data"
                              : !is_aligned(t->data, t->dtype) ? "is not aligned for its dtype"
                                                               : NULL;
        if (problem) return fr_fail(ctx, "%s: the node's input %lld %s", op->label, (long long)i, problem);
    }
    return FR_OK;
}

fr_status run_node(fr_context *ctx, const node *n) {
    const fr_op *op = n->op;
    fr_value in[FR_MAX_PARAMS], out[FR_MAX_PARAMS];
    fr_tensors places = {0};
    run r = {ctx, n, 0};
    bool is_described;
    FR_TRY(check_node(ctx, n, &is_described));
    FR_TRY(parse_arguments(ctx, op, n->arguments, n->inputs, in));
    FR_TRY(redirect_writes(&r, in));
    if (is_described) FR_TRY(fr_infer(ctx, op, in, op->argument_count, out));
    if (is_described) FR_TRY(find_places(&r, out, &places));
    FR_TRY(fr_call_into(ctx, op, in, op->argument_count, places, out));
    if (!is_described) FR_TRY(find_places(&r, out, &places));
    return fill_places(&r, out, places.data);
}

fr_status fr_trace_node(fr_context *ctx, const fr_op *op, const char *arguments, const fr_tensor *inputs,
                        int64_t count, fr_value *out, fr_value *names) {
    fr_value in[FR_MAX_PARAMS];
    FR_TRY(parse_arguments(ctx, op, arguments, (fr_tensors){inputs, count}, in));
    return fr_trace(ctx, op, in, op->argument_count, out, names);
}

fr_status fr_check_hostable(fr_context *ctx, const fr_library *library) {
    return check_hostable(ctx, library);
}
