FROM scratch
COPY script.sh /
CMD ["/script.sh"]
