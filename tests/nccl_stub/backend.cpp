// A c10d backend with ProcessGroupNCCL's manners and no transport, so that the probe's NCCL paths run on a CPU.
// It returns at once, gives no Work for a blocking call, coalesces, and numbers collectives and p2p apart.
#include <pybind11/pybind11.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<Work>;

struct Queued : Work {
  bool wait(std::chrono::milliseconds) override { return true; }
};

struct Stub : Backend {
  using Backend::Backend;
  uint64_t collectives = 0, messages = 0;
  std::vector<uint64_t> tickets;
  bool coalescing = false;

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsCoalescing() const override { return true; }
  uint64_t getSequenceNumberForGroup() override { return collectives; }
  void startCoalescing() override { coalescing = true; }
  WorkPtr endCoalescing() override {
    coalescing = false;
    return message();
  }
  WorkPtr allreduce(Tensors&, const AllreduceOptions& options) override { return collective(options.asyncOp); }
  WorkPtr broadcast(Tensors&, const BroadcastOptions& options) override { return collective(options.asyncOp); }
  WorkPtr barrier(const BarrierOptions&) override {  // It waits inside the call, here for good.
    collective(false);
    for (;;) pause();
  }
  WorkPtr send(Tensors&, int, int) override { return message(); }
  WorkPtr recv(Tensors&, int, int) override { return message(); }

  WorkPtr collective(bool async) {
    tickets.push_back(++collectives);
    if (!async) return WorkPtr();
    return c10::make_intrusive<Queued>();
  }
  WorkPtr message() {
    if (coalescing) return WorkPtr();
    tickets.push_back(++messages);
    return c10::make_intrusive<Queued>();
  }
};

PYBIND11_MODULE(stub_backend, module) {
  pybind11::class_<Stub, Backend, c10::intrusive_ptr<Stub>>(module, "Stub")
      .def(pybind11::init([](int rank, int size) { return c10::make_intrusive<Stub>(rank, size); }))
      .def_readonly("tickets", &Stub::tickets)
      .def_property_readonly("uid", [](Stub&) { return 0; });
}
