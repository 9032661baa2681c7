#include "ffi/gpu/handler.h"

#include <string>

#include "ffi/gpu/error.h"
#include "ffi/gpu/program.h"
#include "xla/ffi/api/ffi.h"

namespace jax_fp4::gpu {
namespace {

namespace ffi = xla::ffi;

// A type for each vendor, since each of XLA's plugins hands out its own ids.
template <Vendor vendor>
struct CallSite {
  static inline ffi::TypeId id = {};

  CallSite(std::string_view kernel, std::string_view plan,
           const std::vector<std::string_view>& images)
      : kernel(kernel), program(vendor, plan, images) {}

  const std::string kernel;
  Program program;
};

// An exception that reached XLA would end the process.
template <typename Body>
ffi::Error Guarded(std::string_view kernel, Body body) {
  const auto error = [&](ffi::ErrorCode code, const std::exception& cause) {
    return ffi::Error(code, "jax_fp4 kernel " + std::string(kernel) + ": " + cause.what() + ".");
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& cause) {
    return error(ffi::ErrorCode::kInvalidArgument, cause);
  } catch (const std::exception& cause) {
    return error(ffi::ErrorCode::kInternal, cause);
  }
}

std::string_view Text(const ffi::Dictionary& attributes, const std::string& name) {
  const auto value = attributes.get<std::string_view>(name);
  Require(value.has_value(), "the call has no string attribute `", name, "`");
  return *value;
}

uintptr_t AddressOf(const ffi::AnyBuffer& given, const Buffer& planned) {
  const auto address = reinterpret_cast<uintptr_t>(given.untyped_data());
  Require(given.size_bytes() == planned.bytes, "`", planned.name, "` must have ", planned.bytes,
          " bytes, got ", given.size_bytes());
  Require((address & (planned.alignment - 1)) == 0, "`", planned.name, "` must be aligned to ",
          planned.alignment, " bytes. Copy it into an array of its own");
  return address;
}

template <Vendor vendor>
ffi::ErrorOr<std::unique_ptr<CallSite<vendor>>> Instantiate(ffi::Dictionary attributes) {
  std::unique_ptr<CallSite<vendor>> site;
  const auto named = attributes.get<std::string_view>("kernel");
  const ffi::Error error = Guarded(named.has_value() ? *named : "without a name", [&] {
    std::vector<std::string_view> images;
    for (std::string name; attributes.contains(name = "binary" + std::to_string(images.size()));) {
      images.push_back(Text(attributes, name));
    }
    site = std::make_unique<CallSite<vendor>>(Text(attributes, "kernel"), Text(attributes, "plan"),
                                              images);
  });
  if (error.failure()) return ffi::Unexpected(error);
  return site;
}

template <Vendor vendor>
ffi::Error Initialize(Stream stream, CallSite<vendor>* site) {
  return Guarded(site->kernel, [&] { site->program.Load(Driver::Get(vendor), stream); });
}

template <Vendor vendor>
ffi::Error Execute(Stream stream, CallSite<vendor>* site, ffi::RemainingArgs inputs,
                   ffi::RemainingRets outputs) {
  return Guarded(site->kernel, [&] {
    const Plan& plan = site->program.plan();
    const size_t output_count = plan.buffers.size() - plan.input_count;
    Require(inputs.size() == plan.input_count && outputs.size() == output_count, "the plan has ",
            plan.input_count, " inputs and ", output_count, " outputs, but the call has ",
            inputs.size(), " and ", outputs.size());
    Addresses addresses;
    size_t filled = 0;
    addresses[0] = 0;
    const auto add = [&](const ffi::AnyBuffer& buffer) {
      addresses[filled + 1] = AddressOf(buffer, plan.buffers[filled]);
      ++filled;
    };
    for (size_t i = 0; i < inputs.size(); ++i) add(inputs.get<ffi::AnyBuffer>(i).value());
    for (size_t i = 0; i < outputs.size(); ++i) add(*outputs.get<ffi::AnyBuffer>(i).value());
    site->program.Run(Driver::Get(vendor), addresses, stream);
  });
}

template <Vendor vendor>
Handlers Bind() {
  using State = ffi::State<CallSite<vendor>>;
  using OnStream = ffi::PlatformStream<Stream>;
  XLA_FFI_DEFINE_HANDLER(instantiate, Instantiate<vendor>, ffi::Ffi::BindInstantiate().Attrs());
  XLA_FFI_DEFINE_HANDLER(initialize, Initialize<vendor>,
                         ffi::Ffi::BindInitialize().Ctx<OnStream>().template Ctx<State>());
  XLA_FFI_DEFINE_HANDLER(
      execute, Execute<vendor>,
      ffi::Ffi::Bind().Ctx<OnStream>().template Ctx<State>().RemainingArgs().RemainingRets(),
      {ffi::Traits::kCmdBufferCompatible});
  static XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<CallSite<vendor>>();
  return {instantiate, initialize, execute, &CallSite<vendor>::id, &info};
}

}  // namespace

Handlers HandlersFor(Vendor vendor) {
  return vendor == Vendor::kCuda ? Bind<Vendor::kCuda>() : Bind<Vendor::kHip>();
}

}  // namespace jax_fp4::gpu
