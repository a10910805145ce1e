// Tensor descriptors, and the two functions that must read one.

#include <stdlib.h>
#include <string.h>

#include "emulator.h"

enum { RECENT_TENSORS = 8, MAX_AXES = 8, FORMAT_NZ = 29, TILE_ROWS = 16, TILE_ROW_BYTES = 32 };

typedef struct {
  char *address;
  size_t bytes;  // 0 unless the tensor is one row, of a type that HCCL takes
  size_t axes;
  int64_t shape[MAX_AXES];
} Tensor;

// Indexed by aclDataType.
static const size_t ITEM_BYTES[64] = {
    [0] = 4, [1] = 2, [2] = 1, [3] = 4, [4] = 1, [6] = 2, [9] = 8, [11] = 8, [27] = 2,
};

int pad_row(char *source, size_t source_bytes, char *target, size_t target_bytes);

Tensor *aclCreateTensor(const int64_t *shape, uint64_t axes, int dtype, const int64_t *strides,
                        int64_t offset, int format, const int64_t *storage_shape,
                        uint64_t storage_axes, char *storage) {
  static __thread Tensor tensors[RECENT_TENSORS];
  static __thread unsigned created;
  Tensor *tensor = &tensors[created++ % RECENT_TENSORS];
  size_t item = ITEM_BYTES[dtype & 63];
  *tensor = (Tensor){storage + offset * item, axes == 2 && shape[0] == 1 ? shape[1] * item : 0};
  tensor->axes = axes <= MAX_AXES ? axes : 0;
  memcpy(tensor->shape, shape, tensor->axes * sizeof *shape);
  return tensor;
}

// The one kernel with a body. For the list form of all-gather, torch_npu's process group pads a
// row with zeros, and calls the kernel without passing the dispatcher.
int aclnnConstantPadNdGetWorkspaceSize(Tensor *source, void *padding, void *value, Tensor *target) {
  if (supervised || !source->bytes || target->bytes < source->bytes) return launch_kernel();
  return pad_row(source->address, source->bytes, target->address, target->bytes);
}

int aclnnConstantPadNd(void) { return OK; }

// NZ stores (..., K, N) as (..., N / width, K / 16, 16, width), both rounded up. The caller frees
// the shape.
int aclnnNpuFormatCastCalculateSizeAndFormat(const Tensor *source, int format, int dtype,
                                             int64_t **shape, uint64_t *axes, int *actual_format) {
  size_t item = ITEM_BYTES[dtype & 63];
  if (source->axes < 2 || !item) return NOT_SUPPORTED;
  *shape = memcpy(malloc(2 * sizeof source->shape), source->shape, sizeof source->shape);
  *axes = source->axes;
  *actual_format = format;
  if (format != FORMAT_NZ) return OK;
  int64_t *last = *shape + source->axes - 2;
  int64_t k = last[0], n = last[1], width = TILE_ROW_BYTES / item;
  last[0] = (n + width - 1) / width;
  last[1] = (k + TILE_ROWS - 1) / TILE_ROWS;
  last[2] = TILE_ROWS;
  last[3] = width;
  *axes += 2;
  return OK;
}
