/* A formula over rows of floats, such as "x0 * rsqrt(mean(x0 * x0) + 1e-6)". ops.yaml has its language.
 *
 * It is interpreted an instruction at a time over a block that fits the first cache, so that choosing the
 * instruction costs little beside doing it. */
#ifndef FERRULE_FORMULA_H
#define FERRULE_FORMULA_H

#include <ferrule/kernel.h>

#define run_formula FR_TIERED(run_formula)

/* Constant, name and number of operands. Those from SUM on look along the row. */
/* clang-format off */
#define FORMULA_FUNCTIONS(X) \
    X(ADD, add, 2) X(SUB, sub, 2) X(MUL, mul, 2) X(DIV, div, 2) X(NEG, neg, 1) \
    X(ABS, abs, 1) X(MAXIMUM, maximum, 2) X(MINIMUM, minimum, 2) X(GT, gt, 2) X(GE, ge, 2) \
    X(EQ, eq, 2) X(WHERE, where, 3) X(SQRT, sqrt, 1) X(RSQRT, rsqrt, 1) X(EXP, exp, 1) \
    X(TANH, tanh, 1) X(SIGMOID, sigmoid, 1) X(ERF, erf, 1) X(RELU, relu, 1) X(SILU, silu, 1) \
    X(GELU, gelu, 1) X(GELU_TANH, gelu_tanh, 1) X(BFLOAT16, bfloat16, 1) X(FLOAT16, float16, 1) X(LOG, log, 1) \
    X(LOG1P, log1p, 1) X(EXPM1, expm1, 1) X(SIN, sin, 1) X(COS, cos, 1) X(FLOOR, floor, 1) \
    X(POW, pow, 2) X(SUM, sum, 1) X(MEAN, mean, 1) X(MEAN_SQUARE, mean_square, 1) X(AMAX, amax, 1) \
    X(CENTRE, centre, 1) X(ROTATE_HALF, rotate_half, 1) X(ROTATE_PAIRS, rotate_pairs, 1)
/* clang-format on */

typedef enum operation {
    OP_INPUT,
    OP_NUMBER,
#define OPERATION(constant, name, operands) OP_##constant,
    FORMULA_FUNCTIONS(OPERATION)
#undef OPERATION
} operation;

enum { MOST_INSTRUCTIONS = 128, MOST_FORMULA_INPUTS = 16 };

typedef struct instruction {
    uint8_t operation, operand_count;
    uint8_t operands[3]; /* earlier instructions; for OP_INPUT, the input's number */
    uint8_t slot;        /* the block of working memory that holds its result */
    float number;
} instruction;

typedef struct bytecode {
    int count, result, slots;
    bool reads_rows, rotates;
    instruction code[MOST_INSTRUCTIONS];
} bytecode;

/* `name` is the argument's, for messages. The formula may use x0 and on, `inputs` of them. */
fr_status parse_formula(fr_context *ctx, const char *name, const char *text, int64_t inputs, bytecode *f);

/* The same for one that is applied to a part of a row at a time. */
static inline fr_status parse_epilogue(fr_context *ctx, const char *text, int64_t inputs, bytecode *f) {
    FR_TRY(parse_formula(ctx, "epilogue", text, inputs, f));
    return f->reads_rows ? fr_fail(ctx, "epilogue must not look along the row, got \"%.200s\"", text) : FR_OK;
}

static inline bool is_first_input(const bytecode *f) {
    return f->code[f->result].operation == OP_INPUT && f->code[f->result].operands[0] == 0;
}

/* Rows of floats, each padded to whole vectors. */
typedef struct lines {
    const float *data;
    int64_t pitch; /* 0 if every row is the same */
    bool uniform;  /* a row is one vector, whose lanes are equal */
} lines;

/* `work` has f->slots blocks of `count` padded rows. The result lies there, in an input, or, if `out` is
 * not NULL, in `out`, whose rows are then whole. */
lines run_formula(const bytecode *f, const lines *inputs, int64_t count, int64_t width, float *work,
                  float *out, int64_t out_pitch);

#endif
