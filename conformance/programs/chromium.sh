# Headless Chromium runs a page's script.
echo '<p id="result"></p><script>result.textContent = 6 * 7</script>' >page.html
chromium --headless --no-sandbox --disable-gpu --dump-dom "file://$PWD/page.html" | grep -o '<p.*</p>'
