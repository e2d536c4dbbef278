#include "python/exchange.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <string>

namespace baton {
namespace {

namespace nb = nanobind;
using nb::dlpack::dltensor;
using Code = nb::dlpack::dtype_code;

// DLManagedTensorVersioned and DLPackExchangeAPI, whose layouts DLPack fixes for a major version.
constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1;

struct ManagedTensor {
  std::uint32_t major, minor;
  void* owner;
  void (*deleter)(ManagedTensor*);
  std::uint64_t flags;
  dltensor tensor;
};

struct ExchangeApi {
  std::uint32_t major, minor;
  const void *previous_api, *allocate, *managed_from_python;
  int (*managed_to_python)(ManagedTensor*, void** object);
  int (*borrow_from_python)(void* object, dltensor*);
};

// Constant after import.
const ExchangeApi* api;
PyTypeObject* tensor_type;

constexpr nb::dlpack::dtype dlpack_type(Code code, std::uint8_t bits) {
  return {std::uint8_t(code), bits, 1};
}

// In the order of Dtype.
constexpr nb::dlpack::dtype kTypes[] = {
    dlpack_type(Code::Float, 32),  dlpack_type(Code::Float, 64),
    dlpack_type(Code::Bfloat, 16), dlpack_type(Code::Float8_E4M3FN, 8),
    dlpack_type(Code::UInt, 8),    dlpack_type(Code::Int, 32),
    dlpack_type(Code::Int, 64),    dlpack_type(Code::Float, 16)};
static_assert(std::size(kTypes) == std::size_t(Dtype::other));

struct Published {
  ManagedTensor managed;
  Memory memory;
  Extents shape, strides;
};

}  // namespace

void connect_to_torch() {
  nb::object type = nb::module_::import_("torch").attr("Tensor");
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  if (!api || api->major != kMajorVersion || !api->borrow_from_python) {
    throw nb::import_error("this PyTorch lacks version 1 of DLPack's C exchange API");
  }
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

Tensor borrow(nb::handle object, const char* name) {
  if (!PyObject_TypeCheck(object.ptr(), tensor_type)) {
    throw nb::type_error((std::string(name) + " must be a tensor").c_str());
  }
  dltensor source;
  if (api->borrow_from_python(object.ptr(), &source) != 0) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_ValueError, "%s must be a dense tensor on the CPU", name);
  }
  require(source.device.device_type == kCpu, name, " must be on the CPU");
  require(source.ndim <= kMaxRank, name, " has too many axes");
  Tensor tensor{name,
                static_cast<char*>(source.data) + source.byte_offset,
                Dtype(std::ranges::find(kTypes, source.dtype) - kTypes),
                source.ndim,
                {},
                {}};
  std::copy_n(source.shape, source.ndim, tensor.shape.begin());
  std::copy_n(source.strides, source.ndim, tensor.strides.begin());
  return tensor;
}

nb::object publish(Memory memory, Dtype dtype, int rank, const Extents& shape,
                   const Extents& strides) {
  auto* owner = new Published{{}, std::move(memory), shape, strides};
  owner->managed = {
      .major = kMajorVersion,
      .minor = 0,
      .owner = owner,
      .deleter = [](ManagedTensor* self) { delete static_cast<Published*>(self->owner); },
      .flags = 0,
      .tensor = {owner->memory.get(),
                 {kCpu, 0},
                 rank,
                 kTypes[int(dtype)],
                 owner->shape.data(),
                 owner->strides.data(),
                 0}};
  void* object = nullptr;
  if (api->managed_to_python(&owner->managed, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace baton
