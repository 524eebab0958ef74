// The dashboard's files, which the build puts into the program.
#ifndef GRADSYNC_SERVER_WEB_ASSETS_H_
#define GRADSYNC_SERVER_WEB_ASSETS_H_

#include <map>
#include <string_view>

namespace gradsync::server {

// By name, such as "index.html".
const std::map<std::string_view, std::string_view>& DashboardFiles();

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_WEB_ASSETS_H_
