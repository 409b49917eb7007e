#include "runtime/Notice.h"

#include <mutex>
#include <set>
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

void noticeOnce(const std::string& message) {
  static auto* given = new std::set<std::string>; // a thread may compile while the process exits
  std::unique_lock lock(handlerMutex);
  const bool isNew = given->insert(message).second;
  lock.unlock();
  if (isNew) notice(message);
}

} // namespace attnc
