#include "bridge.h"

/* EVERY_SLOT applies X to the octal numbers 00000 to 07777. A macro cannot call itself, hence one a digit. */
/* clang-format off */
#define DIGITS_1(X, p) X(p##0) X(p##1) X(p##2) X(p##3) X(p##4) X(p##5) X(p##6) X(p##7)
#define DIGITS_2(X, p) DIGITS_1(X, p##0) DIGITS_1(X, p##1) DIGITS_1(X, p##2) DIGITS_1(X, p##3) \
                       DIGITS_1(X, p##4) DIGITS_1(X, p##5) DIGITS_1(X, p##6) DIGITS_1(X, p##7)
#define DIGITS_3(X, p) DIGITS_2(X, p##0) DIGITS_2(X, p##1) DIGITS_2(X, p##2) DIGITS_2(X, p##3) \
                       DIGITS_2(X, p##4) DIGITS_2(X, p##5) DIGITS_2(X, p##6) DIGITS_2(X, p##7)
#define EVERY_SLOT(X)  DIGITS_3(X, 00) DIGITS_3(X, 01) DIGITS_3(X, 02) DIGITS_3(X, 03) \
                       DIGITS_3(X, 04) DIGITS_3(X, 05) DIGITS_3(X, 06) DIGITS_3(X, 07)
/* clang-format on */

#define DEFINE(slot)                                                                                         \
    static void trampoline_##slot(boxed *stack, uint64_t arguments, uint64_t results) {                      \
        (void)arguments, (void)results;                                                                      \
        run_slot(stack, slot);                                                                               \
    }
#define CASE(slot)                                                                                           \
    case slot: return trampoline_##slot;

EVERY_SLOT(DEFINE)

/* A table would need a relocation for each, which is 100 kB in every bundle. */
boxed_kernel trampoline_for(int slot) {
    switch (slot) {
        EVERY_SLOT(CASE)
    default: return NULL;
    }
}
