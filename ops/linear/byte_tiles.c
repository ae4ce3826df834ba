#include <ferrule/vec.h>

#ifdef FR_BYTE_DOT
#define BYTE_DOT fr_vdot_bytes
#define BYTE_DOT_BIAS FR_BYTE_DOT_BIAS
#endif

#include "byte_tiles.h"

void multiply_int8(const tile *t) { multiply_kind(INT8, t); }
void multiply_int4(const tile *t) { multiply_kind(INT4, t); }
void multiply_affine(const tile *t) { multiply_kind(AFFINE, t); }

#ifndef FR_BYTE_DOT
void multiply_int4_bytes(const tile *t) { multiply_any_rows(INT4_BYTES, FETCH_NOTHING, t); }
#endif
