// The simulated device "sim", a PrivateUse1 backend whose kernels are the CPU's.
//
// It models what the fork has to get right on a GPU: memory of its own that runs out, a random generator of its own,
// errors for tensors on two devices, and copies to the host that arrive only once the host has waited for the device.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <mutex>
#include <set>

namespace {

using at::Tensor;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

// Autograd runs the backward pass on a thread of its own. Freeing a tensor may come back here, hence recursive.
std::recursive_mutex mutex;

// Python reads and writes these through ctypes: keep `_Counters` in backend.py the same.
struct Counters {
  int64_t allocated = 0;
  int64_t peak = 0;
  int64_t capacity = int64_t{1} << 40;
  int64_t synchronizations = 0;
  int64_t bytes_to_host = 0;
  int64_t pinned = 0;  // in use or cached
} counters;

// Memory

struct Block {
  void* data;
  int64_t size;
};

struct DeviceAllocator final : at::Allocator {
  static constexpr int64_t kGranularity = 512;  // as on CUDA

  at::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex);
    const int64_t size = (bytes + kGranularity - 1) / kGranularity * kGranularity;
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        counters.allocated + size <= counters.capacity,
        "The simulated device is out of memory: it has ", counters.capacity - counters.allocated, " bytes for ", size);
    auto* block = new Block{c10::alloc_cpu(size), size};
    counters.allocated += size;
    counters.peak = std::max(counters.peak, counters.allocated);
    return {block->data, block, release, kDevice};
  }

  static void release(void* context) {
    std::lock_guard lock(mutex);
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    counters.allocated -= block->size;
    c10::free_cpu(block->data);
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} device_allocator;

// Like torch's, it rounds up to a power of two, and keeps freed blocks for later requests of that size.
struct PinnedAllocator final : at::Allocator {
  // These are never destroyed, since tensors may still be freed while the process exits.
  static inline auto& cache = *new std::unordered_multimap<int64_t, Block*>;
  static inline auto& addresses = *new std::set<const void*>;

  at::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex);
    const int64_t size = std::bit_ceil(bytes);
    auto cached = cache.extract(size);
    Block* block = cached ? cached.mapped() : new Block{c10::alloc_cpu(size), size};
    counters.pinned += cached ? 0 : size;
    addresses.insert(block->data);
    return {block->data, block, release, at::kCPU};
  }

  static void release(void* context) {
    std::lock_guard lock(mutex);
    auto* block = static_cast<Block*>(context);
    cache.emplace(block->size, block);
  }

  static void empty_cache() {
    std::lock_guard lock(mutex);
    for (auto [size, block] : std::exchange(cache, {})) {
      counters.pinned -= size;
      addresses.erase(block->data);
      c10::free_cpu(block->data);
      delete block;
    }
  }

  static bool owns(const void* data) {
    std::lock_guard lock(mutex);
    return addresses.contains(data);
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} pinned_allocator;

// Returns a CPU tensor over the same memory, for the CPU's kernels and for gloo.
Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// Copies and synchronization

// The values of the non-blocking copies that have not arrived, by the pinned memory that they are for. Holding only the
// storage weakly lets the cache reuse it, as it does once a real copy has finished.
struct LateCopy {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  Tensor target;
  Tensor values;
};
auto& late_copies = *new std::vector<LateCopy>;

// The fallback moves each kernel's arguments to the CPU and back, which a real kernel does not do.
thread_local bool is_in_kernel = false;

void finish_copies() {
  std::lock_guard lock(mutex);
  c10::InferenceMode below_autograd;
  for (auto& copy : std::exchange(late_copies, {})) {
    if (!copy.storage.expired()) {
      copy.target.copy_(copy.values);
    }
  }
}

void synchronize() {
  if (!is_in_kernel) {
    ++counters.synchronizations;
    finish_copies();
  }
}

// Leaves all bits of `target` set, which is NaN or -1, until the next synchronization.
void copy_late(const Tensor& source, const Tensor& target) {
  std::lock_guard lock(mutex);
  c10::InferenceMode below_autograd;
  Tensor alias = at::from_blob(target.data_ptr(), target.sizes(), target.strides(), target.options());
  Tensor values = at::empty(target.sizes(), target.options()).copy_(host_view(source));
  Tensor garbage = at::empty(target.sizes(), target.options());
  std::memset(garbage.data_ptr(), 0xFF, garbage.nbytes());
  alias.copy_(garbage);
  late_copies.push_back({target.storage().getWeakStorageImpl(), alias, values});
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!is_in_kernel && source.device() != target.device() && target.numel()) {
    const Tensor& on_host = source.is_cpu() ? source : target;
    const bool is_pinned = PinnedAllocator::owns(on_host.storage().data());
    counters.bytes_to_host += target.is_cpu() ? target.nbytes() : 0;
    if (!non_blocking || (target.is_cpu() && !is_pinned)) {
      synchronize();
    } else if (target.is_cpu()) {
      copy_late(source, target);
      return target;
    } else if (is_pinned) {
      finish_copies();  // the device works in order, so a copy back sees what an earlier copy has written
    }
  }
  host_view(target).copy_(host_view(source));
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (target.sizes() != source.sizes()) {
    at::native::resize_(target, source.sizes());
  }
  return copy_from(source, target, false);
}

at::Scalar read_scalar(const Tensor& tensor) {
  synchronize();
  return host_view(tensor).item();
}

// Kernels

at::Generator& generator() {
  static at::Generator own = at::detail::createCPUGenerator();
  return own;
}

void check_devices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto& schema = op.schema();
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::IValue& argument = arguments[position];
    std::vector<Tensor> tensors;  // the optional ones by which `index` and `index_put` select may be on the CPU
    if (argument.isTensor()) {
      tensors = {argument.toTensor()};
    } else if (argument.isTensorList()) {
      tensors = argument.toTensorVector();
    }
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK(
          !tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0,
          "Expected all tensors to be on the same device, but `", schema.arguments()[position].name(), "` of ",
          schema.name(), " is on the CPU");
    }
  }
}

// Runs any operator with the CPU's kernel.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  check_devices(op, torch::jit::last(*stack, count));
  const bool has_data_dependent_result =
      op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  if (has_data_dependent_result && !op.schema().name().starts_with("aten::index")) {
    synchronize();
  }
  if (auto position = op.schema().argumentIndexWithName("generator")) {
    c10::IValue& given = torch::jit::peek(*stack, *position, count);
    given = given.isNone() ? c10::IValue(generator()) : given;
  }
  struct InKernel {
    bool before = std::exchange(is_in_kernel, true);
    ~InKernel() { is_in_kernel = before; }
  } in_kernel;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(
    c10::IntArrayRef size,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<at::Device>,
    std::optional<bool>,
    std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef size,
    c10::IntArrayRef stride,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<at::Device>,
    std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kKeys, c10::dtype_or_default(dtype));
}

// What torch asks of any backend. There is one device, with one stream.

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }

  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void synchronizeDevice(const c10::DeviceIndex) const override { synchronize(); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(sim, library) {
  at::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("host_view", host_view);
  library.def("get_rng_state", [] { return generator().get_state(); });
  library.def("set_rng_state", [](const Tensor& state) { generator().set_state(state); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", read_scalar);
  // These only describe memory, and the CPU's own work on any device. The fallback would copy instead.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("resize_", at::native::resize_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

}  // namespace

extern "C" {
Counters* sim_counters() { return &counters; }
void sim_synchronize() { synchronize(); }
void sim_empty_pinned_cache() { PinnedAllocator::empty_cache(); }
}
