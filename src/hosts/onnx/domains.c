/* A namespace is a domain. Sessions point into their domains, so those of a library are made once and kept.
 */
#include "../common/values.h"
#include "ort.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct registration {
    struct registration *next;
    const void *table;
    const fr_library *library;
    ort_api api;
    bool is_whole;
    struct {
        ort_op op;
        void *domain; /* in the first operator of a namespace */
    } entries[];
} registration;

static registration *registrations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local const fr_library *chosen;

static bool is_a_node(const fr_op *op) {
    const bool is_out = op->argument_count && is_generated(&op->arguments[op->argument_count - 1]);
    return !is_out && !(op->flags & FR_OP_ATEN);
}

static fr_status add_op(fr_context *ctx, registration *r, uint32_t index) {
    const fr_op *const *ops = r->library->ops;
    const size_t length = strcspn(ops[index]->name, ":");
    uint32_t first = 0;
    while (!is_a_node(ops[first]) || strncmp(ops[first]->name, ops[index]->name, length + 1) != 0) first++;
    if (first == index) {
        char *name = fr_scratch(ctx, (int64_t)length + 1, 1);
        if (!name) return FR_ERROR;
        memcpy(name, ops[index]->name, length);
        name[length] = '\0';
        FR_TRY(checked(ctx, &r->api, r->api.CreateCustomOpDomain(name, &r->entries[first].domain)));
    }
    r->entries[index].op = describe_op(&r->api, ops[index]);
    return checked(ctx, &r->api, r->api.CustomOpDomain_Add(r->entries[first].domain, &r->entries[index].op));
}

static const registration *find_or_make(fr_context *ctx, const void *const *table,
                                        const fr_library *library) {
    registration *r = registrations;
    while (r && !(r->table == table && r->library == library && r->is_whole)) r = r->next;
    if (r) return r;
    if (!(r = calloc(1, sizeof *r + library->op_count * sizeof *r->entries))) {
        fr_fail(ctx, "out of memory for the operators of %s", library->name);
        return NULL;
    }
    r->next = registrations, r->table = table, r->library = library;
    registrations = r;
#define FIND(place, result, name, parameters) memcpy(&r->api.name, &table[place], sizeof r->api.name);
    ORT_FUNCTIONS(FIND)
    for (uint32_t i = 0; i < library->op_count; i++)
        if (is_a_node(library->ops[i]) && add_op(ctx, r, i) != FR_OK) return NULL;
    r->is_whole = true;
    return r;
}

fr_status fr_onnx_register(fr_context *ctx, const struct OrtApiBase *base, struct OrtSessionOptions *options,
                           const fr_library *library) {
    if (!base || !options || !library)
        return fr_fail(ctx, "fr_onnx_register needs ONNX Runtime's API, a session's options and a library");
    FR_TRY(check_hostable(ctx, library));
    const ort_base *ort = (const ort_base *)base;
    const void *const *table = ort->GetApi(ORT_VERSION);
    if (!table)
        return fr_fail(ctx, "Ferrule needs ONNX Runtime 1.17 or newer, got %s", ort->GetVersionString());
    pthread_mutex_lock(&lock);
    const registration *r = find_or_make(ctx, table, library);
    pthread_mutex_unlock(&lock);
    for (uint32_t i = 0; r && i < library->op_count; i++)
        if (r->entries[i].domain)
            FR_TRY(checked(ctx, &r->api, r->api.AddCustomOpDomain(options, r->entries[i].domain)));
    return r ? FR_OK : FR_ERROR;
}

void fr_onnx_choose(const fr_library *library) { chosen = library; }

/* What RegisterCustomOpsLibrary looks for. */
FR_EXPORT void *RegisterCustomOps(struct OrtSessionOptions *options, const struct OrtApiBase *base);

void *RegisterCustomOps(struct OrtSessionOptions *options, const struct OrtApiBase *base) {
    fr_context_storage storage;
    fr_context *ctx = fr_context_init(&storage, fr_standalone_host());
    const fr_status status = chosen ? fr_onnx_register(ctx, base, options, chosen)
                                    : fr_fail(ctx, "call ferrule.onnx.register, or fr_onnx_choose first");
    ort_api api;
    memcpy(&api.CreateStatus, ((const ort_base *)base)->GetApi(1), sizeof api.CreateStatus);
    void *error = status == FR_OK ? NULL : api.CreateStatus(ORT_STATUS_FAIL, fr_error(ctx));
    chosen = NULL;
    fr_context_clear(ctx);
    return error;
}
