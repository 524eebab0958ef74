// What each URL of the dashboard and the metrics gives.
#ifndef GRADSYNC_SERVER_WEB_PAGES_H_
#define GRADSYNC_SERVER_WEB_PAGES_H_

#include <map>
#include <string>

#include "server/service/services.h"

namespace gradsync::server {

struct Page {
  int status;
  std::string content_type;
  std::string body;
};

// One line of text.
Page ErrorPage(int status, const std::string& message);

// The paths under /api are internal to the dashboard.
Page PageAt(const std::string& path, std::map<std::string, std::string> query,
            const Services& services);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_PAGES_H_
