#include "runtime/Notice.h"

#include <mutex>
#include <utility>

namespace attnc {
namespace {

std::mutex handlerMutex;
NoticeHandler currentHandler;

} // namespace

void setNoticeHandler(NoticeHandler handler) {
  const std::scoped_lock lock(handlerMutex);
  currentHandler = std::move(handler);
}

void notice(const std::string& message) {
  std::unique_lock lock(handlerMutex);
  const NoticeHandler handler = currentHandler;
  lock.unlock(); // the handler may call attnc
  if (handler) handler(message);
}

} // namespace attnc
