// Messages that are not failures. The library prints nothing: it hands them to the application.
#pragma once

#include <functional>
#include <string>

namespace attnc {

using NoticeHandler = std::function<void(const std::string& message)>;

/// With no handler, notices are dropped.
void setNoticeHandler(NoticeHandler handler);

void notice(const std::string& message);

/// Unless this process has had the same message.
void noticeOnce(const std::string& message);

} // namespace attnc
