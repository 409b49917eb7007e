#include "runtime/cuda/Device.h"

#include "runtime/Target.h"
#include "tests/runtime/MockDriver.h"
#include "tests/runtime/Support.h"

using namespace attnc;
using test::ScopedVariable;

TEST_CASE("auto takes the device's description") {
  const ScopedVariable unset("ATTNC_GPU", nullptr);
  CHECK(resolveTarget("AUTO").gpu->name == "h100");
  CHECK(targetForDevice(mock::kL4).gpu->name == "l4");
  CHECK(targetForDevice(mock::kL4).capability == 89);
  CHECK_REFUSED(targetForDevice(mock::kT4), "too old");
}

TEST_CASE("ATTNC_GPU gives the budgets, and the device the architecture") {
  const ScopedVariable variable("ATTNC_GPU", "A100");
  CHECK(resolveTarget("auto").gpu->name == "a100");
  CHECK(resolveTarget("auto").capability == 90);
  CHECK(targetForDevice(mock::kH100, "l4").gpu->name == "l4");
  CHECK(resolveTarget("rtx5090").capability == 120);
}

TEST_CASE("a GPU that is unknown, or that the device can't stand in for, is refused") {
  CHECK_REFUSED(targetForDevice(mock::kL4, "h100"), "Hopper's instructions");
  const ScopedVariable variable("ATTNC_GPU", "h9000");
  CHECK_REFUSED(resolveTarget("auto"), "ATTNC_GPU: unknown GPU 'h9000'");
}

TEST_CASE("a buffer keeps its bytes through a move") {
  mock::reset();
  const std::string sent = "bytes";
  DeviceBuffer first(mock::kL4, sent.size());
  first.upload(sent.data());
  const DeviceBuffer second(std::move(first));
  synchronize(mock::kL4);
  std::string received(sent.size(), ' ');
  second.download(received.data());
  CHECK(received == sent);
  CHECK(DeviceBuffer(mock::kL4, 0).data() == nullptr);
}
