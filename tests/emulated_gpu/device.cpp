// Host memory and CPU kernels under CUDA's dispatch key. For the length of each operator, its tensors are marked as
// CPU tensors. This uses private parts of torch's C++ API.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <unordered_set>

using namespace c10;

extern "C" {
long emulated_host_waits = 0;
long emulated_uploads = 0;
// The byte that new tensors are filled with, or -1 for none. 0xFF is NaN or -1, so a read of unwritten memory shows.
long emulated_fill = 0xFF;
}

static const Device GPU(kCUDA, 0), HOST(kCPU);

struct OneDeviceGuard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, OneDeviceGuard);

// Pinned memory is ordinary memory, recognised by this deleter.
static void free_pinned(void* data) { free_cpu(data); }

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    return {data, data, &free_pinned, HOST};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
};

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override {
    static PinnedAllocator allocator;
    return &allocator;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" void emulated_set_storage_device(StorageImpl* storage, int on_gpu) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(on_gpu ? GPU : HOST);
}

struct TensorWithPublicDevice : TensorImpl {
  using TensorImpl::device_opt_;
};

static void set_device(const std::vector<at::Tensor>& tensors, Device device) {
  for (const auto& tensor : tensors) {
    auto* impl = tensor.unsafeGetTensorImpl();
    emulated_set_storage_device(impl->storage().unsafeGetStorageImpl(), device == GPU);
    impl->_change_backend_component_keys(device);
    impl->*(&TensorWithPublicDevice::device_opt_) = device;
  }
}

static std::vector<at::Tensor> tensors_in(const IValue& value) {
  std::vector<at::Tensor> found;
  if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef())
      for (const auto& tensor : tensors_in(item)) found.push_back(tensor);
  return found;
}

static const std::unordered_set<std::string> READS_VALUES = {
    "aten::_local_scalar_dense", "aten::nonzero", "aten::equal",    "aten::masked_select",
    "aten::_unique2",            "aten::bincount", "aten::unique_dim"};
static const std::unordered_set<std::string> TAKES_INDICES = {"aten::index", "aten::index_put_",
                                                              "aten::_index_put_impl_"};
static const std::unordered_set<std::string> ALLOCATES = {"aten::empty", "aten::empty_strided"};

static void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const size_t first = stack->size() - op.schema().arguments().size();
  std::vector<at::Tensor> on_gpu, on_host;
  emulated_host_waits += READS_VALUES.count(name);

  for (size_t place = first; place < stack->size(); place++) {
    auto& argument = (*stack)[place];
    if (argument.isDevice()) argument = HOST;
    if (argument.isStorage()) emulated_set_storage_device(argument.toStorage().unsafeGetStorageImpl(), false);
    const bool is_index = place == first + 1 && TAKES_INDICES.count(name);
    for (const auto& tensor : tensors_in(argument)) {
      if (is_index && tensor.scalar_type() == kBool) emulated_host_waits++;
      (tensor.is_cuda() ? on_gpu : on_host).push_back(tensor);
      if (tensor.is_cuda()) continue;
      if (name == "aten::copy_") {
        const bool is_upload = place != first;
        const bool is_pinned = tensor.storage().data_ptr().get_deleter() == &free_pinned;
        emulated_uploads += is_upload;
        emulated_host_waits += !(is_upload && is_pinned && (*stack)[first + 2].toBool());
      } else if (is_index) {
        emulated_host_waits++;
      } else {
        const bool is_scalar = tensor.dim() == 0 && name != "aten::cat" && name != "aten::_fused_adamw_";
        TORCH_CHECK(is_scalar, "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", name);
      }
    }
  }

  set_device(on_gpu, HOST);
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (...) {
    set_device(on_gpu, GPU);
    throw;
  }
  for (size_t place = first; place < stack->size(); place++) {
    for (const auto& result : tensors_in((*stack)[place])) {
      if (std::any_of(on_host.begin(), on_host.end(), [&](auto& other) { return other.is_same(result); })) continue;
      if (emulated_fill >= 0 && ALLOCATES.count(name) && result.scalar_type() != kBool && result.numel())
        std::memset(result.storage().mutable_data(), emulated_fill, result.storage().nbytes());
      on_gpu.push_back(result);
    }
  }
  set_device(on_gpu, GPU);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

// These have one kernel for all devices, which would pick a CUDA routine by itself.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (auto name : {"copy_", "convolution", "convolution_backward", "native_layer_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}
