// The module baton_kernels.cpu._native.
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <nanobind/nanobind.h>

#include "ops/ops.h"
#include "ops/recording.h"
#include "python/arguments.h"
#include "python/exchange.h"

namespace baton {
namespace {

constexpr const char* kCapsuleName = "baton.InstructionSet";

// Those that this processor and its operating system can run, fastest first.
nb::dict instruction_sets() {
  nb::dict sets;
#ifdef __x86_64__
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16") &&
      __builtin_cpu_supports("avx512vnni")) {
    sets["avx512"] = nb::capsule(&avx512::kInstructionSet, kCapsuleName);
  }
  if (has_avx512) sets["avx512f"] = nb::capsule(&avx512f::kInstructionSet, kCapsuleName);
  if (has_avx2) sets["avx2"] = nb::capsule(&avx2::kInstructionSet, kCapsuleName);
#endif
  sets["portable"] = nb::capsule(&portable::kInstructionSet, kCapsuleName);
  return sets;
}

// Taking the GIL back can cost a whole switch interval, so an op of microseconds keeps it.
enum class Gil { keep, release };

Gil by_size(handle x, const char* name) {
  return borrow(x, name).size() < 1 << 16 ? Gil::keep : Gil::release;
}

// Records the ops that this thread calls on one context, while it runs a function.
struct Recorder {
  static inline thread_local Recorder* active = nullptr;

  Context& context;
  Recording recording;
  std::vector<nb::object> results;  // whose memory the recording uses
};

template <class Result, class... Parameters, class... Arguments>
nb::object call(Result (*op)(Context&, Parameters...), Gil gil, Context& context,
                const Arguments&... arguments) {
  const auto bound = [=](Context& own) { return op(own, arguments...); };
  const auto run = [&] {
    if (gil == Gil::keep) {
      if (std::unique_lock lock(context.mutex, std::try_to_lock); lock) return bound(context);
    }
    nb::gil_scoped_release released;
    std::lock_guard lock(context.mutex);
    return bound(context);
  };
  Recorder* recorder = Recorder::active;
  require(!recorder || &recorder->context == &context, "other ops are being recorded");
  if constexpr (std::is_void_v<Result>) {
    run();
    if (recorder) recorder->recording.add(bound);
    return nb::none();
  } else {
    Result result = run();
    if (!recorder) return publish(std::move(result));
    recorder->recording.add(bound, result);
    return recorder->results.emplace_back(publish(std::move(result)));
  }
}

void bind_recorder(nb::module_& module) {
  nb::class_<Recorder> type(module, "Recorder");
  type.def(
      "__init__", [](Recorder* self, Context& context) { new (self) Recorder{context}; },
      nb::keep_alive<1, 2>());
  type.def("run", [](Recorder& self, nb::callable function) {
    require(!Recorder::active, "this thread is already recording");
    const std::unique_ptr<Recorder, void (*)(Recorder*)> scope(
        Recorder::active = &self, [](Recorder*) { Recorder::active = nullptr; });
    return function();
  });
  type.def("replay", [](Recorder& self) {
    nb::gil_scoped_release released;
    std::lock_guard lock(self.context.mutex);
    self.recording.replay(self.context);
  });
}

void bind_products(nb::class_<Context>& type) {
  type.def(
      "pack",
      [](Context& c, handle weight, handle scales, handle target) {
        return call(pack, Gil::release, c, borrow(weight, "weight"),
                    borrow_optional(scales, "scales"), matrix(c, target, "weight"));
      },
      nb::arg(), nb::arg().none(), nb::arg());
  type.def("embed", [](Context& c, handle table, handle tokens) {
    const Tensor ids = borrow(tokens, "tokens");
    return call(embed, ids.size() <= 16 ? Gil::keep : Gil::release, c, matrix(c, table, "table"),
                ids);
  });
  type.def("linear", [](Context& c, handle x, handle weight) {
    return call(linear, Gil::release, c, borrow(x, "x"), matrix(c, weight, "weight"));
  });
  type.def("linear_per_head", [](Context& c, handle x, handle weight) {
    return call(linear_per_head, Gil::release, c, borrow(x, "x"), matrix(c, weight, "weight"));
  });
  type.def("swiglu", [](Context& c, handle x, handle gate, handle up, float limit) {
    return call(swiglu, Gil::release, c, borrow(x, "x"), matrix(c, gate, "gate"),
                matrix(c, up, "up"), limit);
  });
  type.def("experts", [](Context& c, handle x, handle chosen, handle weights, handle gate,
                         handle up, handle down, float limit, bool float64) {
    const auto run = [&](auto op) {
      return call(op, Gil::release, c, borrow(x, "x"), borrow(chosen, "chosen"),
                  borrow(weights, "weights"), matrix(c, gate, "gate"), matrix(c, up, "up"),
                  matrix(c, down, "down"), limit);
    };
    return float64 ? run(experts<double>) : run(experts<float>);
  });
}

void bind_rowwise(nb::class_<Context>& type) {
  type.def("scale", [](Context& c, handle x, float factor) {
    return call(scale, by_size(x, "x"), c, borrow(x, "x"), factor);
  });
  type.def("add", [](Context& c, handle x, handle y, float factor) {
    return call(add, by_size(x, "x"), c, borrow(x, "x"), borrow(y, "y"), factor);
  });
  type.def("rms_norm", [](Context& c, handle x, handle weight, float eps) {
    return call(rms_norm, by_size(x, "x"), c, borrow(x, "x"), borrow(weight, "weight"), eps);
  });
  type.def("rotate", [](Context& c, handle x, handle positions, handle table, bool interleaved) {
    return call(rotate, by_size(x, "x"), c, borrow(x, "x"),
                Rotation{borrow(positions, "positions"), borrow(table, "table"), interleaved});
  });
}

void bind_streams(nb::class_<Context>& type) {
  type.def("update_streams", [](Context& c, handle streams, handle update, handle mixing) {
    return call(update_streams, by_size(streams, "streams"), c, borrow(streams, "streams"),
                borrow(update, "update"), borrow(mixing, "mixing"));
  });
  type.def("merge_streams", [](Context& c, handle streams, handle hyper, handle weight, float eps) {
    return call(merge_streams, Gil::release, c, borrow(streams, "streams"), hyper_weights(hyper),
                borrow(weight, "weight"), eps);
  });
}

void bind_cache(nb::class_<Context>& type) {
  type.def("compress", [](Context& c, handle own, handle tokens, handle slots, handle table) {
    return call(compress, Gil::release, c, compression(own), token_map(tokens),
                borrow(slots, "slots"), borrow(table, "table"));
  });
  type.def(
      "write_cache",
      [](Context& c, handle cache, handle slots, handle x, handle norm, handle rotation) {
        return call(write_cache, by_size(x, "x"), c, paged(cache, "cache"), borrow(slots, "slots"),
                    borrow(x, "x"), optional_norm(norm), optional_rotation(rotation));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  type.def("gather_pages", [](Context& c, handle source, handle pages, handle out) {
    return call(gather_pages, by_size(out, "out"), c, borrow(source, "source"),
                borrow(pages, "pages"), borrow(out, "out"));
  });
  type.def("scatter_pages", [](Context& c, handle target, handle pages, handle data) {
    return call(scatter_pages, by_size(data, "data"), c, borrow(target, "target"),
                borrow(pages, "pages"), borrow(data, "data"));
  });
}

void bind_attention(nb::class_<Context>& type) {
  type.def(
      "attention",
      [](Context& c, handle queries, handle keys, handle values, handle tokens, float scale,
         handle window) {
        return call(attention, Gil::release, c, borrow(queries, "queries"), paged(keys, "keys"),
                    paged(values, "values"), token_map(tokens), scale,
                    window.is_none() ? kNoWindow : nb::cast<Index>(window));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  type.def("select_keys", [](Context& c, handle queries, handle head_weights, handle keys,
                             handle tokens, Index count) {
    return call(select_keys, Gil::release, c, borrow(queries, "queries"),
                borrow(head_weights, "head_weights"), paged(keys, "keys"), token_map(tokens),
                count);
  });
  type.def(
      "latent_attention",
      [](Context& c, handle latent_queries, handle rope_queries, handle latents, handle rope_keys,
         handle tokens, handle selected, float scale) {
        return call(latent_attention, Gil::release, c, borrow(latent_queries, "latent_queries"),
                    borrow(rope_queries, "rope_queries"), paged(latents, "latents"),
                    paged(rope_keys, "rope_keys"), token_map(tokens),
                    borrow_optional(selected, "selected"), scale);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  type.def(
      "compressed_attention",
      [](Context& c, handle queries, handle recent, Index window, handle compressed,
         handle selected, handle sinks, handle table, float eps, float scale) {
        return call(compressed_attention, Gil::release, c, borrow(queries, "queries"),
                    entries(recent), window, optional_entries(compressed),
                    borrow_optional(selected, "selected"), borrow(sinks, "sinks"),
                    borrow(table, "table"), eps, scale);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
      nb::arg(), nb::arg());
}

void bind_choices(nb::class_<Context>& type) {
  type.def("route_softmax", [](Context& c, handle logits, Index count) {
    return call(route_softmax, by_size(logits, "logits"), c, borrow(logits, "logits"), count);
  });
  type.def("route_grouped", [](Context& c, handle logits, handle bias, Index groups,
                               Index kept_groups, Index count, bool normalise, float scale) {
    return call(route_grouped, by_size(logits, "logits"), c, borrow(logits, "logits"),
                borrow(bias, "bias"), GroupedRouter{groups, kept_groups, count, normalise, scale});
  });
  type.def("route_softplus", [](Context& c, handle logits, handle bias, Index count, float scale) {
    return call(route_softplus, by_size(logits, "logits"), c, borrow(logits, "logits"),
                borrow(bias, "bias"), count, scale);
  });
  type.def("route_hashed", [](Context& c, handle logits, handle table, handle tokens, float scale) {
    return call(route_hashed, by_size(logits, "logits"), c, borrow(logits, "logits"),
                borrow(table, "table"), borrow(tokens, "tokens"), scale);
  });
  type.def("sample", [](Context& c, handle logits, handle rows) {
    return call(sample, by_size(logits, "logits"), c, borrow(logits, "logits"),
                sampling_rows(rows));
  });
  type.def("logprobs", [](Context& c, handle logits, handle tokens, Index count) {
    return call(logprobs, by_size(logits, "logits"), c, borrow(logits, "logits"),
                borrow(tokens, "tokens"), count);
  });
}

}  // namespace

NB_MODULE(_native, module) {
  connect_to_torch();
  nb::set_leak_warnings(false);  // a daemon thread may well hold a context at exit
  module.def("instruction_sets", instruction_sets);

  nb::class_<Context> type(module, "Context");
  type.def("__init__", [](Context* self, nb::capsule set, bool bfloat16, int threads) {
    require(threads >= 1, "threads must be at least 1, not ", threads);
    new (self) Context(*static_cast<InstructionSet*>(set.data(kCapsuleName)), bfloat16, threads);
  });
  type.def_prop_ro("panel_width", [](const Context& c) { return c.kernels.panel_width; });
  bind_products(type);
  bind_rowwise(type);
  bind_streams(type);
  bind_cache(type);
  bind_attention(type);
  bind_choices(type);
  bind_recorder(module);
}

}  // namespace baton
