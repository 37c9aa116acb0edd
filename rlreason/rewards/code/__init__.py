"""Running a completion's program against its row's tests."""
