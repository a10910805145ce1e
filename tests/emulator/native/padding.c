// The one kernel with a body. For the list form of all-gather, torch_npu's process group pads a
// row with zeros, and calls the kernel without passing the dispatcher.

#include "emulator.h"

enum { RECENT_TENSORS = 8 };

typedef struct {
  char *address;
  size_t bytes;  // 0 unless the tensor is one row, of a type that HCCL takes
} Row;

// Indexed by aclDataType.
static const size_t ITEM_BYTES[64] = {
    [0] = 4, [1] = 2, [2] = 1, [3] = 4, [4] = 1, [6] = 2, [9] = 8, [11] = 8, [27] = 2,
};

int pad_row(char *source, size_t source_bytes, char *target, size_t target_bytes);

Row *aclCreateTensor(const int64_t *shape, uint64_t axes, int dtype, const int64_t *strides,
                     int64_t offset, int format, const int64_t *storage_shape,
                     uint64_t storage_axes, char *storage) {
  static __thread Row rows[RECENT_TENSORS];
  static __thread unsigned created;
  Row *row = &rows[created++ % RECENT_TENSORS];
  size_t item = ITEM_BYTES[dtype & 63];
  *row = (Row){storage + offset * item, axes == 2 && shape[0] == 1 ? shape[1] * item : 0};
  return row;
}

int aclnnConstantPadNdGetWorkspaceSize(Row *source, void *padding, void *value, Row *target) {
  if (supervised || !source->bytes || target->bytes < source->bytes) return launch_kernel();
  return pad_row(source->address, source->bytes, target->address, target->bytes);
}

int aclnnConstantPadNd(void) { return OK; }
