"""The page at `/`, in headless Chromium over the scripted ranks."""
