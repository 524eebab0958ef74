// Controls which symbols the shared library exports.
#ifndef GRADSYNC_EXPORT_H_
#define GRADSYNC_EXPORT_H_

// Marks a function that the shared library exports. Every other symbol is hidden.
#define GRADSYNC_EXPORT __attribute__((visibility("default")))

#endif  // GRADSYNC_EXPORT_H_
