#include "image.h"

#include <pthread.h>
#include <string.h>

enum { SLICES = 16 };

/* Entry b of table k is the remainder of the byte b followed by k zeros. */
static uint32_t tables[SLICES][256];
static pthread_once_t tables_once = PTHREAD_ONCE_INIT;

static uint32_t add_byte(uint32_t crc, uint8_t byte) { return crc >> 8 ^ tables[0][(uint8_t)crc ^ byte]; }

static void make_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
        tables[0][byte] = crc;
    }
    for (int k = 1; k < SLICES; k++)
        for (int byte = 0; byte < 256; byte++) tables[k][byte] = add_byte(tables[k - 1][byte], 0);
}

uint32_t crc32_of(const void *data, int64_t size) {
    pthread_once(&tables_once, make_tables);
    const uint8_t *next = data;
    uint32_t crc = UINT32_MAX;
    for (; size >= SLICES; size -= SLICES, next += SLICES) {
        uint32_t first, rest = 0;
        memcpy(&first, next, sizeof first);
        first ^= crc;
#pragma GCC unroll 12
        for (int k = 4; k < SLICES; k++) rest ^= tables[SLICES - 1 - k][next[k]];
        crc = rest ^ tables[15][first & 255] ^ tables[14][first >> 8 & 255] ^ tables[13][first >> 16 & 255] ^
              tables[12][first >> 24];
    }
    for (; size > 0; size--) crc = add_byte(crc, *next++);
    return ~crc;
}
