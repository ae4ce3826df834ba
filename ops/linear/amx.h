/* The few AMX instructions that a projection needs. A register's number must be a literal. */
#ifndef FERRULE_LINEAR_AMX_H
#define FERRULE_LINEAR_AMX_H

#include <ferrule/half.h>
#include <string.h>

enum { AMX_REGISTERS = 8, AMX_ROWS = 16, AMX_BYTES = 64 };

typedef struct amx_config {
    uint8_t palette, first_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} amx_config;

#ifndef FR_STAND_INS
#define AMX_CONFIGURE(config) __asm__ volatile("ldtilecfg %0" : : "m"(config))
#define AMX_RELEASE() __asm__ volatile("tilerelease")
#define AMX_ZERO(n) __asm__ volatile("tilezero %%tmm" #n : :)
#define AMX_LOAD(n, from, pitch)                                                                             \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #n : : "r"(from), "r"((int64_t)(pitch)) : "memory")
#define AMX_STORE(n, to, pitch)                                                                              \
    __asm__ volatile("tilestored %%tmm" #n ", (%0,%1,1)" : : "r"(to), "r"((int64_t)(pitch)) : "memory")
#define AMX_DOT_BYTES(sum, a, b) __asm__ volatile("tdpbsud %%tmm" #b ", %%tmm" #a ", %%tmm" #sum : :)
#define AMX_DOT_PAIRS(sum, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sum : :)
#else
typedef union amx_row {
    int8_t signed_bytes[AMX_BYTES];
    uint8_t bytes[AMX_BYTES];
    uint16_t halves[AMX_BYTES / 2];
    int32_t words[AMX_BYTES / 4];
    float floats[AMX_BYTES / 4];
} amx_row;

static _Thread_local amx_config amx_shapes;
static _Thread_local amx_row amx_registers[AMX_REGISTERS][AMX_ROWS];

/* Traps where the instruction would: on shapes that are not configured, or that do not match. */
static inline void amx_dot(bool pairs, int sum, int a, int b) {
    const amx_config *s = &amx_shapes;
    if (s->palette != 1 || !s->rows[sum] || s->rows[sum] > AMX_ROWS || s->rows[sum] != s->rows[a] ||
        s->bytes[a] != 4 * s->rows[b] || s->bytes[sum] != s->bytes[b])
        __builtin_trap();
    for (int m = 0; m < s->rows[sum]; m++) {
        for (int k = 0; k < s->rows[b]; k++) {
            const amx_row *x = &amx_registers[a][m], *w = &amx_registers[b][k];
            amx_row *to = &amx_registers[sum][m];
            for (int i = 0; !pairs && i < s->bytes[b]; i++)
                to->words[i / 4] += x->signed_bytes[4 * k + i % 4] * w->bytes[i];
            for (int i = 0; pairs && i < s->bytes[b] / 2; i++)
                to->floats[i / 2] +=
                    fr_from_bfloat16(x->halves[2 * k + i % 2]) * fr_from_bfloat16(w->halves[i]);
        }
    }
}

#define AMX_CONFIGURE(config) (amx_shapes = (config))
#define AMX_RELEASE() (amx_shapes = (amx_config){0})
#define AMX_ZERO(n) memset(amx_registers[n], 0, sizeof amx_registers[n])
#define AMX_LOAD(n, from, pitch)                                                                             \
    for (int64_t row = 0; row < amx_shapes.rows[n]; row++)                                                   \
    memcpy(&amx_registers[n][row], (const char *)(from) + row * (pitch), amx_shapes.bytes[n])
#define AMX_STORE(n, to, pitch)                                                                              \
    for (int64_t row = 0; row < amx_shapes.rows[n]; row++)                                                   \
    memcpy((char *)(to) + row * (pitch), &amx_registers[n][row], amx_shapes.bytes[n])
#define AMX_DOT_BYTES(sum, a, b) amx_dot(false, sum, a, b)
#define AMX_DOT_PAIRS(sum, a, b) amx_dot(true, sum, a, b)
#endif

#endif
