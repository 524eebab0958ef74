// The files in web/dashboard, which the build compiles into the program.
#ifndef GRADSYNC_SERVER_WEB_ASSETS_H_
#define GRADSYNC_SERVER_WEB_ASSETS_H_

#include <map>
#include <string_view>

namespace gradsync::server {

// Maps each file's name, such as "index.html", to its contents.
const std::map<std::string_view, std::string_view>& DashboardFiles();

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_ASSETS_H_
