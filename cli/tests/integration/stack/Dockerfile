FROM localhost:5000/shop-base
WORKDIR /app
COPY app.py .
USER user
HEALTHCHECK --interval=2s --retries=60 CMD curl -sf http://localhost:8000/health
CMD ["python3", "app.py"]
