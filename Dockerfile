# PyTorch's wheels bring CUDA's libraries, and kernels compile through NVRTC, so the image needs no toolkit.
FROM python:3.12-slim

COPY . /src
RUN pip install --no-cache-dir /src && rm -r /src

# Compiled kernels and downloads go to /data too, so that one volume outlasts the container.
ENV XDG_CACHE_HOME=/data/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["htserve", "serve", "--host", "0.0.0.0"]
CMD ["--models-dir", "/models", "--hibernate-dir", "/data/snapshots"]
