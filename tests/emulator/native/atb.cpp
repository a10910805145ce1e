// ATB, the library in Huawei's NNAL package, as far as torch_npu's bindings call it. Its
// operations do nothing. The virtual functions are in the order of ATB's headers.

#include <cstdint>
#include <string>

namespace atb {

struct Context {
  virtual ~Context() = default;
  virtual int SetExecuteStream(void *) { return 0; }
};

struct Operation {
  virtual ~Operation() = default;
  virtual std::string GetName() const { return "emulated"; }
  virtual int InferShape() const { return 0; }
  virtual uint32_t GetInputNum() const { return 0; }
  virtual uint32_t GetOutputNum() const { return 0; }
  virtual int Setup(const void *, uint64_t &workspace_bytes) { return workspace_bytes = 0; }
  virtual int Execute() { return 0; }
};

struct Tensor;

struct Utils {
  static uint64_t GetTensorSize(const Tensor &);
};

uint64_t Utils::GetTensorSize(const Tensor &) { return 0; }

int CreateContext(Context **context) {
  *context = new Context;
  return 0;
}

int DestroyContext(Context *context) {
  delete context;
  return 0;
}

template <typename Parameters>
int CreateOperation(const Parameters &, Operation **operation) {
  *operation = new Operation;
  return 0;
}

int DestroyOperation(Operation *operation) {
  delete operation;
  return 0;
}

#define OPERATION(Parameters) \
  namespace infer {           \
  struct Parameters;          \
  }                           \
  template int CreateOperation(const infer::Parameters &, Operation **);

OPERATION(ElewiseParam)
OPERATION(GroupTopkParam)
OPERATION(LinearParam)
OPERATION(PagedAttentionParam)
OPERATION(ReshapeAndCacheParam)
OPERATION(RmsNormParam)
OPERATION(RopeParam)
OPERATION(SelfAttentionParam)

}  // namespace atb
