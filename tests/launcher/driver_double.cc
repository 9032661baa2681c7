// Stands in for both drivers and both BLAS libraries, and records each call as a line of JSON.
//
// It also lets XLA's CPU backend drive the real GPU handlers: `Execute` gives them a stream, and
// runs the stages as XLA does on a GPU, with the last one inside a simulated graph capture.
// Stream s belongs to device s. A CUDA kernel named "k_8_4" has parameters of 8 and 4 bytes. For a
// real kernel, `double_declare` gives such a name.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "ffi/gpu/abi/cublaslt.h"
#include "ffi/gpu/abi/cuda.h"
#include "ffi/gpu/abi/hip.h"
#include "ffi/gpu/abi/hipblaslt.h"
#include "xla/ffi/api/c_api.h"

namespace {

namespace gpu = jax_fp4::gpu;

std::mutex mutex;
std::string calls, failing, parameters;
std::atomic<bool> recording{true};
std::atomic<long> stream_number{1}, live_objects{0}, launches{0};
thread_local long current_device = 0;
thread_local bool capturing = false;

// cuBLASLt's version, the GPU, and the algorithm that is suggested ahead of number 77, if any.
struct Installed {
  int version = 130201, capability = 90, id = 0, split_k = 0, stages = 0;
} installed;

struct Module {
  long device;
  std::map<std::string, long> functions;
};
using Function = std::pair<const std::string, long>;  // Its symbol and device.
using Descriptor = std::map<int, uint64_t>;

std::string Hex(const void* data, size_t size) {
  std::string text;
  for (size_t i = 0; i < size; ++i) {
    const int byte = static_cast<const unsigned char*>(data)[i];
    text += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return text;
}

void Put(std::ostream& out, const std::string& text) { out << '"' << text << '"'; }
void Put(std::ostream& out, const void* address) { out << reinterpret_cast<uintptr_t>(address); }
void Put(std::ostream& out, uint64_t number) { out << number; }
template <typename T>
void Put(std::ostream& out, const std::vector<T>& list) {
  out << '[';
  for (const T& item : list) Put(out << (&item == list.data() ? "" : ","), item);
  out << ']';
}
void Put(std::ostream& out, const Descriptor& map) {
  const char* comma = "";
  out << '{';
  for (const auto& [key, value] : map) out << comma << '"' << key << "\":" << value, comma = ",";
  out << '}';
}

// Returns the call's status.
template <typename... Values>
int Record(const char* name, const Values&... values) {
  const std::lock_guard lock(mutex);
  if (recording) {
    std::ostringstream line;
    line << "[\"" << name << "\"," << current_device << ',' << capturing;
    (Put(line << ',', values), ...);
    calls += line.str() + "]\n";
  }
  return failing == name ? 209 : 0;
}

template <typename T>
int Create(int status, void** out, T object) {
  if (status == 0) *out = new T(std::move(object)), ++live_objects;
  return status;
}

template <typename T>
int Destroy(void* object) {
  delete static_cast<T*>(object);
  --live_objects;
  return 0;
}

int Load(void** module, const void* image) {
  const std::string tag = static_cast<const char*>(image) + 64;
  return Create(Record("load", tag), module, Module{current_device, {}});
}

int Unload(void* module) {
  Record("unload", static_cast<Module*>(module)->device);
  return Destroy<Module>(module);
}

int Find(void** function, void* handle, const char* symbol) {
  auto* module = static_cast<Module*>(handle);
  *function = &*module->functions.emplace(symbol, module->device).first;
  return Record("find", std::string(symbol));
}

int Launch(void* handle, std::vector<uint32_t> sizes, void* stream, const std::string& arguments,
           const std::vector<uint32_t>& attributes) {
  const auto* function = static_cast<Function*>(handle);
  if (function->second != current_device) return 400;
  ++launches;
  return Record("launch", function->first, sizes, stream, arguments, attributes);
}

int Fill(void* start, unsigned char value, size_t bytes, void* stream) {
  std::memset(start, value, bytes);
  return Record("fill", start, value, bytes, stream);
}

int SetAttribute(void* descriptor, int attribute, const void* value, size_t bytes) {
  std::memcpy(&(*static_cast<Descriptor*>(descriptor))[attribute], value, bytes);
  return 0;
}

const Descriptor& Fields(void* descriptor) { return *static_cast<Descriptor*>(descriptor); }

XLA_FFI_Handler *initializers[2], *executors[2];

XLA_FFI_Error* Execute(int vendor, XLA_FFI_CallFrame* original) {
  if (original->extension_start && original->extension_start->type == XLA_FFI_Extension_Metadata) {
    return executors[vendor](original);
  }
  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = reinterpret_cast<void*>(stream_number.load());
    return nullptr;
  };
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = initializers[vendor](&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  capturing = true;
  XLA_FFI_Error* error = executors[vendor](&frame);
  capturing = false;
  return error;
}

}  // namespace

extern "C" {

// With these declarations, a definition below that differs from the launcher's does not compile.
#define DECLARE(result, name, parameters) result name parameters;
JAX_FP4_CUDA_FUNCTIONS(DECLARE)
JAX_FP4_HIP_FUNCTIONS(DECLARE)
JAX_FP4_CUBLASLT_FUNCTIONS(DECLARE)
JAX_FP4_CUBLASLT_GROUPED_FUNCTIONS(DECLARE)
JAX_FP4_BLASLT_FUNCTIONS(DECLARE)
JAX_FP4_HIPBLASLT_FUNCTIONS(DECLARE)

void double_wrap(int vendor, XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
  initializers[vendor] = initialize, executors[vendor] = execute;
}
XLA_FFI_Error* double_execute_cuda(XLA_FFI_CallFrame* frame) { return Execute(0, frame); }
XLA_FFI_Error* double_execute_rocm(XLA_FFI_CallFrame* frame) { return Execute(1, frame); }
void double_use_stream(int number) { stream_number = number; }
void double_declare(const char* name) { parameters = name; }
void double_record(int on) { recording = on; }
void double_install(int version, int capability, int id, int split_k, int stages) {
  installed = {version, capability, id, split_k, stages};
}
int double_live_objects() { return live_objects; }
int double_launches() { return launches; }
void double_fail(const char* name) {
  const std::lock_guard lock(mutex);
  failing = name;
}
const char* double_take_calls() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken = std::move(calls), calls.clear();
  return taken.c_str();
}

int cuGetErrorName(int, const char** name) { return *name = "DOUBLE_ERROR", 0; }
int cuGetErrorString(int, const char** text) { return *text = "told to fail", 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) {
  return *context = (void*)long{device}, 0;
}
int cuCtxGetDevice(int* device) { return *device = current_device, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  const int answers[] = {installed.capability / 10, installed.capability % 10};
  return *value = answers[attribute == gpu::cuda::kDeviceCapabilityMinor], 0;
}
int cuStreamGetCtx(void* stream, void** context) { return *context = stream, 0; }
int cuCtxGetCurrent(void** context) { return *context = (void*)current_device, 0; }
int cuCtxSetCurrent(void* context) { return current_device = (long)context, 0; }
int cuModuleLoadData(void** module, const void* image) { return Load(module, image); }
int cuModuleUnload(void* module) { return Unload(module); }
int cuModuleGetFunction(void** f, void* module, const char* name) { return Find(f, module, name); }
int cuFuncSetAttribute(void*, int key, int value) { return Record("allow", key, value); }
int cuMemsetD8Async(uint64_t start, unsigned char value, size_t bytes, void* stream) {
  return Fill(reinterpret_cast<void*>(start), value, bytes, stream);
}
int cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, void* base, const uint64_t* shape,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                           int interleave, int swizzle, int l2_promotion, int fill) {
  if (reinterpret_cast<uintptr_t>(map) % 64) return 1;
  std::memset(map, 0xee, 128);
  return Record("tensor_map", type, base, std::vector(shape, shape + rank),
                std::vector(strides, strides + rank - 1), std::vector(box, box + rank),
                std::vector(steps, steps + rank), interleave, swizzle, l2_promotion, fill);
}
int cuLaunchKernelEx(const gpu::cuda::LaunchConfig* c, void* function, void** arguments, void**) {
  std::string bytes;
  const std::string& symbol =
      parameters.empty() ? static_cast<Function*>(function)->first : parameters;
  for (size_t at = 0; (at = symbol.find('_', at) + 1);) {
    bytes += Hex(*arguments++, std::atoi(&symbol[at]));
  }
  std::vector<uint32_t> attributes;
  for (const auto* a = c->attributes; a != c->attributes + c->attribute_count; ++a) {
    attributes.insert(attributes.end(), {uint32_t(a->id), a->value[0], a->value[1], a->value[2]});
  }
  return Launch(
      function,
      {c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared_bytes},
      c->stream, bytes, attributes);
}

// Only Triton's launcher needs these. It calls the first two, and links against the rest.
int cuPointerGetAttribute(uint64_t* value, int, uint64_t address) { return *value = address, 0; }
int cuInit(unsigned) { return 0; }
#define UNUSED(name) \
  int name() { std::abort(); }
UNUSED(cuCtxGetLimit)
UNUSED(cuCtxSetLimit)
UNUSED(cuFuncGetAttribute)
UNUSED(cuFuncSetCacheConfig)
UNUSED(cuPointerGetAttributes)
UNUSED(cuStreamIsCapturing)

const char* hipGetErrorName(int) { return "DOUBLE_ERROR"; }
const char* hipGetErrorString(int) { return "told to fail"; }
int hipGetLastError() { return 0; }
int hipGetStreamDeviceId(void* stream) { return (long)stream; }
int hipGetDevice(int* device) { return *device = current_device, 0; }
int hipSetDevice(int device) { return current_device = device, 0; }
int hipModuleLoadData(void** module, const void* image) { return Load(module, image); }
int hipModuleUnload(void* module) { return Unload(module); }
int hipModuleGetFunction(void** f, void* module, const char* name) { return Find(f, module, name); }
int hipMemsetD8Async(void* start, unsigned char value, size_t bytes, void* stream) {
  return Fill(start, value, bytes, stream);
}
int hipModuleLaunchKernel(void* function, uint32_t gx, uint32_t gy, uint32_t gz, uint32_t bx,
                          uint32_t by, uint32_t bz, uint32_t shared, void* stream, void** arguments,
                          void** extra) {
  if (arguments || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4] != (void*)3) return 1;
  return Launch(function, {gx, gy, gz, bx, by, bz, shared}, stream,
                Hex(extra[1], *static_cast<size_t*>(extra[3])), {});
}

const char* cublasLtGetStatusString(int) { return "told to fail"; }
size_t cublasLtGetVersion() { return installed.version; }
int cublasLtCreate(void** handle) { return *handle = (void*)current_device, Record("lt_handle"); }
int cublasLtMatmulDescCreate(void** desc, int compute, int scale) {
  return Create(0, desc, Descriptor{{100, compute}, {101, scale}});  // Keys that no attribute has.
}
int cublasLtMatrixLayoutCreate(void** layout, int type, uint64_t rows, uint64_t columns,
                               int64_t pitch) {
  return Create(0, layout, Descriptor{{0, type}, {2, rows}, {3, columns}, {4, pitch}});
}
int cublasLtGroupedMatrixLayoutCreate(void** layout, int type, int groups, const void*, const void*,
                                      const void*) {
  return Create(0, layout, Descriptor{{0, type}, {5, groups}});
}
int cublasLtMatrixLayoutSetAttribute(void* layout, int key, const void* value, size_t bytes) {
  return SetAttribute(layout, key, value, bytes);
}
int cublasLtMatmulPreferenceCreate(void** wishes) { return Create(0, wishes, Descriptor{}); }
int cublasLtMatmulDescDestroy(void* desc) { return Destroy<Descriptor>(desc); }
int cublasLtMatrixLayoutDestroy(void* layout) { return Destroy<Descriptor>(layout); }
int cublasLtMatmulPreferenceDestroy(void* wishes) { return Destroy<Descriptor>(wishes); }
int cublasLtMatmulDescSetAttribute(void* desc, int key, const void* value, size_t bytes) {
  return SetAttribute(desc, key, value, bytes);
}
int cublasLtMatmulPreferenceSetAttribute(void* wishes, int key, const void* value, size_t bytes) {
  return SetAttribute(wishes, key, value, bytes);
}
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void* wishes, int,
                                   gpu::cublaslt::HeuristicResult* results, int* found) {
  *found = 0;
  if (Record("lt_heuristic", Fields(wishes))) return 0;
  // An algorithm's words are its attributes, by their numbers.
  if (installed.id) {
    uint64_t* words = results[(*found)++].algorithm.opaque;
    words[0] = installed.id, words[2] = installed.split_k, words[6] = installed.stages;
  }
  results[(*found)++].algorithm.opaque[0] = 77;
  return 0;
}
int cublasLtMatmulAlgoConfigGetAttribute(const gpu::cublaslt::Algorithm* algorithm, int attribute,
                                         void* value, size_t bytes, size_t*) {
  return std::memcpy(value, &algorithm->opaque[attribute], bytes), 0;
}
int cublasLtMatmul(void*, void* desc, const void* alpha, const void* a, void* a_layout,
                   const void* b, void* b_layout, const void* beta, const void*, void*, void* d,
                   void* d_layout, const gpu::cublaslt::Algorithm* algorithm, void* workspace,
                   size_t workspace_bytes, void*) {
  return Record("lt_matmul", Fields(desc), Hex(alpha, 4), Hex(beta, 4), a, Fields(a_layout), b,
                Fields(b_layout), d, Fields(d_layout), algorithm->opaque[0], workspace,
                workspace_bytes);
}

int hipblasLtGetVersion(void*, int* version) { return *version = 100000, 0; }
#define TWIN(name) \
  decltype(cublasLt##name) hipblasLt##name __attribute__((alias("cublasLt" #name)));
TWIN(Create)
TWIN(Matmul)
TWIN(MatmulAlgoGetHeuristic)
TWIN(MatmulDescCreate)
TWIN(MatmulDescDestroy)
TWIN(MatmulDescSetAttribute)
TWIN(MatmulPreferenceCreate)
TWIN(MatmulPreferenceDestroy)
TWIN(MatmulPreferenceSetAttribute)
TWIN(MatrixLayoutCreate)
TWIN(MatrixLayoutDestroy)

}  // extern "C"
