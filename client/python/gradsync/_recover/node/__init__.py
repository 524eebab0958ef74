"""The launcher's side of recovery. None of it needs a live rank."""
