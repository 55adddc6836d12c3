FROM localhost:1/sandkit-base:1
CMD ["replaced"]
CMD ["--flag", "$NOT_EXPANDED"]
ENTRYPOINT ["/bin/echo", "a b"]
