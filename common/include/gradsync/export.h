#ifndef GRADSYNC_EXPORT_H_
#define GRADSYNC_EXPORT_H_

// Marks the functions that the shared library exports. All else in it is hidden.
#define GRADSYNC_EXPORT __attribute__((visibility("default")))

#endif  // GRADSYNC_EXPORT_H_
