#include "bridge.h"

/* Applies X to the hexadecimal numbers 000 to fff. */
#define DIGIT(X, p)                                                                                          \
    X(p##0)                                                                                                  \
    X(p##1)                                                                                                  \
    X(p##2) X(p##3) X(p##4) X(p##5) X(p##6) X(p##7) X(p##8) X(p##9) X(p##a) X(p##b) X(p##c) X(p##d) X(p##e)  \
        X(p##f)
#define TWO_DIGITS_FROM(X, p, a, b, c, d) DIGIT(X, p##a) DIGIT(X, p##b) DIGIT(X, p##c) DIGIT(X, p##d)
#define TWO_DIGITS(X, p)                                                                                     \
    TWO_DIGITS_FROM(X, p, 0, 1, 2, 3)                                                                        \
    TWO_DIGITS_FROM(X, p, 4, 5, 6, 7) TWO_DIGITS_FROM(X, p, 8, 9, a, b) TWO_DIGITS_FROM(X, p, c, d, e, f)
#define THREE_DIGITS_FROM(X, a, b, c, d)                                                                     \
    TWO_DIGITS(X, 0x##a) TWO_DIGITS(X, 0x##b) TWO_DIGITS(X, 0x##c) TWO_DIGITS(X, 0x##d)
#define EVERY_SLOT(X)                                                                                        \
    THREE_DIGITS_FROM(X, 0, 1, 2, 3)                                                                         \
    THREE_DIGITS_FROM(X, 4, 5, 6, 7) THREE_DIGITS_FROM(X, 8, 9, a, b) THREE_DIGITS_FROM(X, c, d, e, f)

#define DEFINE(slot)                                                                                         \
    static void trampoline_##slot(boxed *stack, uint64_t arguments, uint64_t results) {                      \
        (void)arguments, (void)results;                                                                      \
        run_slot(stack, slot);                                                                               \
    }
#define LIST(slot) trampoline_##slot,

EVERY_SLOT(DEFINE)

const boxed_kernel trampolines[SLOT_COUNT] = {EVERY_SLOT(LIST)};
