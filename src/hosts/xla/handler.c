/* XLA gives a handler no data of its own, so one serves every operator, and an attribute says which. */
#include "../node/node.h"
#include "ffi.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef struct entry {
    const struct entry *next;
    const fr_op *op;
    size_t length;
    char key[];
} entry;

static const entry *_Atomic entries;

bool fr_xla_add(const char *key, const fr_op *op) {
    entry *e = malloc(sizeof *e + strlen(key));
    if (!e) return false;
    *e = (entry){atomic_load(&entries), op, strlen(key)};
    memcpy(e->key, key, e->length); /* NOLINT(bugprone-not-null-terminated-result) */
    atomic_store(&entries, e);
    return true;
}

static bool spells(const xla_text *text, const char *letters, size_t length) {
    return text->len == length && memcmp(text->ptr, letters, length) == 0;
}

static const xla_text *attribute(const xla_frame *frame, const char *name) {
    const xla_attributes *all = &frame->attrs;
    for (int64_t i = 0; i < all->size; i++)
        if (all->types[i] == XLA_STRING && spells(all->names[i], name, strlen(name))) return all->attrs[i];
    return NULL;
}

static fr_dtype dtype_of(int number) {
    switch (number) {
#define CASE(ours, theirs, value)                                                                            \
    case value: return FR_##ours;
        XLA_DTYPES(CASE)
    default: return FR_NO_DTYPE;
    }
}

static fr_tensor tensor_of(const xla_buffer *b) {
    return (fr_tensor){b->data, dtype_of(b->dtype), (int32_t)b->rank, b->dims, NULL, {FR_DEVICE_CPU, -1},
                       NULL};
}

static fr_status output(fr_context *ctx, void *frame, int64_t index, fr_tensor *t) {
    (void)ctx;
    *t = tensor_of(((const xla_frame *)frame)->rets.args[index]);
    return FR_OK;
}

static fr_status execute(fr_context *ctx, xla_frame *frame) {
    const xla_text *key = attribute(frame, "op"), *given = attribute(frame, "arguments");
    if (!key || !given)
        return fr_fail(ctx, "a call of a Ferrule operator needs the attributes op and arguments");
    const entry *e = atomic_load(&entries);
    while (e && !spells(key, e->key, e->length)) e = e->next;
    if (!e)
        return fr_fail(ctx, "%.*s is not loaded; load the build that this was traced with, for JAX",
                       (int)fr_min((int64_t)key->len, 400), key->ptr);
    char *arguments = fr_scratch(ctx, (int64_t)given->len + 1, 1);
    fr_tensor *inputs = fr_scratch(ctx, frame->args.size, sizeof *inputs);
    if (!arguments || !inputs) return FR_ERROR;
    if (given->len) memcpy(arguments, given->ptr, given->len);
    arguments[given->len] = '\0';
    for (int64_t i = 0; i < frame->args.size; i++) inputs[i] = tensor_of(frame->args.args[i]);
    return run_node(ctx,
                    &(node){e->op, arguments, {inputs, frame->args.size}, frame->rets.size, output, frame});
}

void *fr_xla_handler(xla_frame *frame) {
    if (frame->extension_start && frame->extension_start->type == XLA_METADATA) {
        xla_metadata *metadata = frame->extension_start->metadata;
        metadata->api_version = (xla_version){sizeof(xla_version), NULL, XLA_MAJOR, XLA_MINOR};
        metadata->traits = 0;
        return NULL;
    }
    const fr_host host = enter_frame(frame);
    fr_context_storage storage;
    fr_context *ctx = fr_context_init(&storage, &host);
    void *error = NULL;
    if (execute(ctx, frame) != FR_OK)
        error = frame->api->Error_Create(
            &(xla_new_error){sizeof(xla_new_error), NULL, fr_error(ctx), XLA_INVALID_ARGUMENT});
    fr_context_clear(ctx);
    leave_frame();
    return error;
}
