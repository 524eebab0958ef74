gradsync_test(common_test
  SOURCES finding_text_test.cc mutex_test.cc settings_test.cc
  LIBRARIES gradsync_common)
