/* formula = {"t" DIGITS "=" sum ";"} sum
 * sum     = product {("+" | "-") product}
 * product = factor {("*" | "/") factor}
 * factor  = "-" factor | NUMBER | "inf" | "nan" | ("x" | "t") DIGITS | [NAME] "(" sum {"," sum} ")" */
#include "formula.h"

#include <math.h>
#include <string.h>

enum { MOST_NESTING = 64 };

typedef struct parser {
    const char *at, *problem;
    bytecode *f;
    int64_t inputs;
    int depth, named;
    uint8_t names[MOST_INSTRUCTIONS];
} parser;

static const struct {
    const char *name;
    size_t length;
    uint8_t operands;
} FUNCTIONS[] = {
#define FUNCTION(constant, name, operands) [OP_##constant] = {#name, sizeof #name - 1, operands},
    FORMULA_FUNCTIONS(FUNCTION)};

static bool is_digit(char c) { return c >= '0' && c <= '9'; }
static bool is_in_name(char c) { return (c >= 'a' && c <= 'z') || c == '_' || is_digit(c); }

static uint8_t refuse(parser *p, const char *problem) {
    if (!p->problem) p->problem = problem;
    return 0;
}

static char peek(parser *p) {
    while (*p->at == ' ') p->at++;
    if (p->problem) return '\0';
    return *p->at;
}

static bool accept(parser *p, char c) {
    const bool found = peek(p) == c;
    p->at += found;
    return found;
}

static uint8_t emit(parser *p, instruction next) {
    if (p->f->count == MOST_INSTRUCTIONS) return refuse(p, "at most 128 terms");
    p->f->reads_rows |= next.operation >= OP_SUM;
    p->f->rotates |= next.operation >= OP_ROTATE_HALF;
    p->f->code[p->f->count] = next;
    return (uint8_t)p->f->count++;
}

static uint8_t emit_number(parser *p, float number) {
    return emit(p, (instruction){.operation = OP_NUMBER, .number = number});
}

static int read_digits(parser *p) {
    int value = 0;
    for (; is_digit(*p->at); p->at++) value = (int)fr_min(value * 10 + (*p->at - '0'), 9999);
    return value;
}

/* By hand, since strtod follows the process's locale. */
static float read_number(parser *p) {
    double digits = 0;
    int exponent = 0;
    for (bool fraction = false; is_digit(*p->at) || (*p->at == '.' && !fraction); p->at++) {
        if (*p->at == '.')
            fraction = true;
        else if (digits < 1e30 && exponent > -9999)
            digits = digits * 10 + (*p->at - '0'), exponent -= fraction;
        else if (!fraction && exponent < 9999)
            exponent++;
    }
    if (*p->at == 'e') {
        const int sign = *++p->at == '-' ? -1 : 1;
        p->at += *p->at == '-' || *p->at == '+';
        if (!is_digit(*p->at)) refuse(p, "an exponent");
        exponent += sign * read_digits(p);
    }
    const double value = digits == 0 || exponent == 0 ? digits : digits * pow(10, exponent);
    return value >= 0x1.ffffffp127 ? INFINITY : (float)value;
}

static uint8_t read_sum(parser *p);

static uint8_t read_call(parser *p, size_t length) {
    instruction call = {.operation = OP_ADD};
    while (FUNCTIONS[call.operation].length != length ||
           memcmp(FUNCTIONS[call.operation].name, p->at, length) != 0)
        if (++call.operation == sizeof FUNCTIONS / sizeof *FUNCTIONS)
            return refuse(p, "an input, a number or a known function");
    p->at += length;
    call.operand_count = FUNCTIONS[call.operation].operands;
    for (int i = 0; i < call.operand_count; i++)
        call.operands[i] = accept(p, i ? ',' : '(') ? read_sum(p) : refuse(p, i ? "another operand" : "`(`");
    return accept(p, ')') ? emit(p, call) : refuse(p, "`)`");
}

static uint8_t read_name(parser *p) {
    size_t length = 0;
    while (is_in_name(p->at[length])) length++;
    if (length == 3 && (!memcmp(p->at, "inf", 3) || !memcmp(p->at, "nan", 3))) {
        p->at += 3;
        return emit_number(p, p->at[-1] == 'f' ? INFINITY : NAN);
    }
    if (length < 2 || !is_digit(p->at[1]) || (*p->at != 'x' && *p->at != 't')) return read_call(p, length);
    const char *start = p->at++;
    const int number = read_digits(p);
    if (number >= (*start == 'x' ? p->inputs : p->named)) {
        p->at = start;
        return refuse(p, *start == 'x' ? "an input that was given" : "a name that was defined");
    }
    return *start == 't' ? p->names[number] : emit(p, (instruction){OP_INPUT, 0, {(uint8_t)number}, 0, 0});
}

static uint8_t read_factor(parser *p) {
    if (is_digit(peek(p))) return emit_number(p, read_number(p));
    if (++p->depth > MOST_NESTING) return refuse(p, "nesting of at most 64");
    uint8_t value;
    if (accept(p, '-')) {
        value = is_digit(peek(p)) ? emit_number(p, -read_number(p))
                                  : emit(p, (instruction){OP_NEG, 1, {read_factor(p)}, 0, 0});
    } else if (accept(p, '(')) {
        value = read_sum(p);
        if (!accept(p, ')')) refuse(p, "`)`");
    } else {
        value = p->problem ? 0 : read_name(p);
    }
    p->depth--;
    return value;
}

static uint8_t read_chain(parser *p, const char signs[2], operation first, uint8_t (*read)(parser *)) {
    uint8_t left = read(p);
    while (peek(p) == signs[0] || peek(p) == signs[1]) {
        const uint8_t chosen = (uint8_t)(first + (*p->at++ == signs[1]));
        left = emit(p, (instruction){chosen, 2, {left, read(p)}, 0, 0});
    }
    return left;
}

static uint8_t read_product(parser *p) { return read_chain(p, "*/", OP_MUL, read_factor); }
static uint8_t read_sum(parser *p) { return read_chain(p, "+-", OP_ADD, read_product); }

/* Reads "t3 =", if that comes next. */
static bool starts_definition(parser *p) {
    if (peek(p) != 't' || !is_digit(p->at[1])) return false;
    const char *start = p->at++;
    const int number = read_digits(p);
    const bool defines = accept(p, '=');
    if (defines && number == p->named && number < MOST_INSTRUCTIONS) return true;
    p->at = start;
    return defines && refuse(p, "definitions in the order t0, t1 and so on");
}

/* A result never takes the slot of an operand, which a rotation would still be reading. */
static void assign_slots(bytecode *f) {
    uint8_t last_use[MOST_INSTRUCTIONS], busy_until[MOST_INSTRUCTIONS] = {0};
    for (int i = 0; i < f->count; i++) {
        last_use[i] = (uint8_t)i;
        for (int j = 0; j < f->code[i].operand_count; j++) last_use[f->code[i].operands[j]] = (uint8_t)i;
    }
    last_use[f->result] = MOST_INSTRUCTIONS;
    for (int i = 0; i < f->count; i++) {
        if (f->code[i].operation == OP_INPUT) continue;
        int slot = 0;
        while (slot < f->slots && busy_until[slot] >= i) slot++;
        f->slots += slot == f->slots;
        f->code[i].slot = (uint8_t)slot;
        busy_until[slot] = last_use[i];
    }
}

fr_status parse_formula(fr_context *ctx, const char *name, const char *text, int64_t inputs, bytecode *f) {
    parser p = {.at = text, .f = f, .inputs = fr_min(inputs, MOST_FORMULA_INPUTS)};
    f->count = f->slots = 0;
    f->reads_rows = f->rotates = false;
    while (starts_definition(&p)) {
        const uint8_t value = read_sum(&p);
        p.names[p.named++] = value;
        if (!accept(&p, ';')) refuse(&p, "`;`");
    }
    f->result = read_sum(&p);
    if (peek(&p)) refuse(&p, "an operator or its end");
    if (p.problem)
        return fr_fail(ctx, "%s must have %s at character %lld, got \"%.200s\"", name, p.problem,
                       (long long)(p.at - text) + 1, text);
    assign_slots(f);
    return FR_OK;
}
