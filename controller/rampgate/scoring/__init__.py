"""An exchange in; its metric values and its redacted copy out. It runs in routers."""
