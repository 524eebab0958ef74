// Maps the HTTP server's URLs to their contents.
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

// A plain-text page with the HTTP status `status`.
Page ErrorPage(int status, const std::string& message);

// The page for /metrics, for a file of the dashboard, or for /api/jobs or /api/job. The last two
// give JSON for the dashboard, and are not a public interface. The caller must have checked the
// token.
Page PageAt(const std::string& path, std::map<std::string, std::string> query,
            const Services& services);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_PAGES_H_
