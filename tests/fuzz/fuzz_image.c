/* A libFuzzer target for the image's loader, and for a run of each program that it accepts.
 *
 * The input is an image. It is tried as it is, and then with its size and checksum put right. */
#include "folder.h"

#include <stdlib.h>
#include <string.h>

enum { MEMORY = 1 << 16, MOST_ARGUMENTS = 8 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);
const char *
__asan_default_options(void); /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* An image may ask for any amount of memory, which must then fail. libFuzzer itself takes 21 MB. */
__attribute__((visibility("default"))) const char *
__asan_default_options(void) { /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
    return "allocator_may_return_null=1:max_allocation_size_mb=32";
}

/* Most changes to bytes only shift the tables, so it mostly changes whole words. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    static const int64_t extremes[] = {-1, 0, 1, 2, 33, INT32_MAX, INT64_MAX, INT64_MIN, (int64_t)1 << 32};
    if (size < sizeof(image_header) || rand_r(&seed) % 8 == 0) return LLVMFuzzerMutate(data, size, most);
    uint8_t *place = data + (size_t)rand_r(&seed) % (size / 8) * 8;
    uint64_t word;
    memcpy(&word, place, sizeof word);
    const int how = rand_r(&seed) % 3, choice = rand_r(&seed);
    word = how == 0   ? word + (uint64_t)(choice % 5 - 2)
           : how == 1 ? (uint64_t)(choice % 40)
                      : (uint64_t)extremes[choice % 9];
    memcpy(place, &word, sizeof word);
    return size;
}

static void call(fr_context *ctx, fr_session *session, const program *p, int64_t size) {
    static int64_t zeros[MEMORY / 8], ones[MEMORY / 8];
    fr_named_tensor arguments[MOST_ARGUMENTS];
    int64_t sizes[MOST_ARGUMENTS][FR_MAX_RANK];
    for (int i = 0; i < 16; i++) ones[i] = 1;
    if (p->argument_count > MOST_ARGUMENTS) return;
    for (int i = 0; i < p->argument_count; i++) {
        const fr_program_view *v = &p->steps.views[i];
        if (v->rank > 4) return;
        for (int d = 0; d < v->rank; d++) sizes[i][d] = size;
        arguments[i] = (fr_named_tensor){p->text + p->buffers[i].source,
                                         {.data = size % 2 ? ones : zeros,
                                          .dtype = (fr_dtype)v->dtype,
                                          .rank = (int32_t)v->rank,
                                          .sizes = sizes[i]}};
    }
    fr_results results;
    (void)fr_session_run(ctx, session, p->text + p->row->function, arguments, p->argument_count, &results);
    fr_context_clear(ctx);
}

/* Each weight is zeros, in memory of exactly its size. */
static void run(fr_context *ctx, fr_image *image) {
    static fr_model model;
    const int64_t count = image->counts[TABLE_weights];
    model.image = image;
    model.weights = calloc((size_t)count + 1, sizeof *model.weights);
    bool fits = model.weights != NULL;
    for (int64_t i = 0; fits && i < count; i++)
        fits = image->weights[i].bytes <= MEMORY &&
               (model.weights[i] = calloc((size_t)image->weights[i].bytes, 1));
    fr_session *session = fits ? fr_session_new(ctx, &model) : NULL;
    for (int64_t i = 0; session && i < image->counts[TABLE_programs]; i++) {
        for (int64_t size = 1; size <= 3; size++) call(ctx, session, &image->linked[i], size);
        (void)fr_session_roll_back(ctx, session, i % 2);
    }
    fr_session_free(session);
    for (int64_t i = 0; model.weights && i < count; i++) free((void *)model.weights[i]);
    free(model.weights);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const fr_library *libraries[] = {ferrule_library(), NULL};
    fr_standalone_threads(1);
    fr_context *ctx = fr_context_new(fr_standalone_host());
    fr_image *image = fr_image_load(ctx, data, (int64_t)size, libraries);
    image_header *mended = !image && size >= sizeof *mended ? malloc(size) : NULL;
    if (mended) {
        memcpy(mended, data, size);
        mended->size = (int64_t)size;
        mended->crc = crc32_of((char *)mended + offsetof(image_header, counts),
                               (int64_t)(size - offsetof(image_header, counts)));
        image = fr_image_load(ctx, mended, (int64_t)size, libraries);
    }
    if (image) run(ctx, image);
    fr_image_free(image);
    free(mended);
    fr_context_free(ctx);
    return 0;
}
