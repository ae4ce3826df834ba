/* Memory of a library's own device. PyTorch has no C function for an allocator, but it imports DLPack. */
#include "bridge.h"

#include <stdlib.h>

enum { DLPACK_EXTENSION_DEVICE = 12, DLPACK_UNSIGNED = 1 };

/* A DLManagedTensor, and after it what it points to. */
typedef struct managed {
    void *data;
    int32_t device_type, device_index, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *sizes, *strides;
    uint64_t byte_offset;
    const fr_allocator *allocator;
    void (*deleter)(struct managed *self);
    int64_t size, stride;
} managed;

static void delete_memory(managed *self) {
    self->allocator->release(self->data);
    free(self);
}

void *fr_torch_device_memory(const fr_allocator *allocator, int64_t bytes) {
    managed *self = malloc(sizeof *self);
    void *data = self ? allocator->allocate(fr_max(bytes, 1)) : NULL;
    if (!data) {
        free(self);
        return NULL;
    }
    *self = (managed){.data = data,
                      .device_type = DLPACK_EXTENSION_DEVICE,
                      .rank = 1,
                      .type_code = DLPACK_UNSIGNED,
                      .bits = 8,
                      .lanes = 1,
                      .sizes = &self->size,
                      .strides = &self->stride,
                      .allocator = allocator,
                      .deleter = delete_memory,
                      .size = bytes,
                      .stride = 1};
    return self;
}
