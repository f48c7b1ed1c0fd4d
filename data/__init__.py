"""Label tables, splits, images, videos, the rendered drive and metrics."""
