/* A program is a list of operator calls that the runtime replays: with one arena for its intermediates, and
 * one fork of the host's threads. Link with -lferrule.
 *
 * A program is only read, so any number of threads may run it at once. */
#ifndef FERRULE_PROGRAM_H
#define FERRULE_PROGRAM_H

#include <ferrule/runtime.h>

FR_BEGIN_C

typedef enum fr_term_kind {
    FR_TERM_NUMBER = 0, /* a */
    FR_TERM_GIVEN = 1,  /* the run's number `a` */
    FR_TERM_ADD = 2,    /* from here on, a and b are earlier terms */
    FR_TERM_MUL = 3,
    FR_TERM_FLOOR_DIV = 4,
    FR_TERM_MIN = 5,
    FR_TERM_MAX = 6
} fr_term_kind;

/* An integer that each run computes, such as a size. */
typedef struct fr_term {
    int64_t kind, a, b;
} fr_term;

/* A tensor within a buffer. `geometry` is where its offset, sizes and strides start among the lists. */
typedef struct fr_program_view {
    int64_t buffer, dtype, rank, geometry;
} fr_program_view;

/* The arguments are as for fr_call, but a tensor is a view's number and an integer is a term's, both in
 * `integer`. In `ints`, a list of tensors has views' numbers, or -1 for None. A list of integers has no data:
 * its `size` is its place among the lists, where its length comes first. */
typedef struct fr_program_step {
    const fr_op *op;
    const fr_value *arguments;
    const int64_t *results; /* for each, the view that takes it, or -1 */
} fr_program_step;

/* The steps between which an intermediate holds its value. */
typedef struct fr_lifetime {
    int64_t first, last;
} fr_lifetime;

/* The buffers are the inputs, then the results, then the intermediates in the order of their first steps.
 * Each is the whole of the view that has its number. */
typedef struct fr_program {
    int64_t term_count, list_size, step_count;
    int64_t number_count, input_count, result_count, intermediate_count;
    const fr_term *terms;
    const int64_t *lists; /* of terms' numbers, end to end */
    const fr_program_view *views;
    const fr_program_step *steps;
    const fr_lifetime *lifetimes;
} fr_program;

/* Allocates the results and runs each step as fr_call would, contract and hooks included. The inputs are on
 * the CPU. If one differs from its view, it fails with FR_FAILURE_PATTERN and no subject, before any step. */
FR_EXPORT fr_status fr_run_program(fr_context *ctx, const fr_program *program, const int64_t *numbers,
                                   const fr_tensor *inputs, fr_tensor *results);

/* An image is programs in a stored form, with no pointers. Threads may share one. */
typedef struct fr_image fr_image;

/* Copies the bytes and checks all of them. The operators come from `libraries`, which ends with NULL. */
FR_EXPORT fr_image *fr_image_load(fr_context *ctx, const void *bytes, int64_t size,
                                  const fr_library *const *libraries);
FR_EXPORT void fr_image_free(fr_image *image);

/* For a writer: a line for each table with its fields, and for each enumeration with its members. */
FR_EXPORT const char *fr_image_layout(void);

/* An instance runs one program of an image, for one thread at a time. It binds each step to its sizes, and
 * checks the step's contract and makes its plan again only when those change. */
typedef struct fr_instance fr_instance;

FR_EXPORT fr_instance *fr_instance_new(fr_context *ctx, const fr_image *image, int64_t program);
FR_EXPORT void fr_instance_free(fr_instance *instance);

/* As fr_run_program. An input that is written must share no memory with another. It fails with
 * FR_FAILURE_CONDITION if the program was not made for this call. */
FR_EXPORT fr_status fr_instance_run(fr_context *ctx, fr_instance *instance, fr_ints numbers,
                                    fr_tensors inputs, fr_tensors *results);

FR_END_C

#endif
