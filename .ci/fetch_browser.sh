#!/bin/sh
# Provides a headless Chromium for the dashboard's tests, without root.
# Usage: .ci/fetch_browser.sh DIRECTORY PYTHON
set -eu
directory=$(mkdir -p "$1" && cd "$1" && pwd)

if ! grep -qs '^ID=debian' /etc/os-release; then
    exec "$2" -m playwright install --only-shell chromium
fi

# Debian's package comes with the shared libraries and fonts that a minimal system lacks.
mkdir -p "$directory/apt/lists/partial" "$directory/apt/archives/partial" "$directory/root"
run_apt() {
    apt-get -qq -o Dir::State::Lists="$directory/apt/lists" -o Dir::Cache="$directory/apt" \
        -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@"
}
run_apt update
run_apt install --download-only --reinstall --no-install-recommends \
    chromium-headless-shell chromium-common fonts-dejavu-core
for package in "$directory"/apt/archives/*.deb; do
    dpkg --extract "$package" "$directory/root"
done
rm -r "$directory/apt"

cat >"$directory/fonts.conf" <<'END'
<fontconfig>
  <dir prefix="relative">root/usr/share/fonts</dir>
  <cachedir prefix="relative">font-cache</cachedir>
</fontconfig>
END
cat >"$directory/chromium" <<'END'
#!/bin/sh
directory=$(dirname "$0")
export FONTCONFIG_FILE="$directory/fonts.conf"
LD_LIBRARY_PATH=$(printf '%s:' "$directory"/root/usr/lib/*-linux-gnu* "$directory"/root/lib/*-linux-gnu*)
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH%:}"
exec "$directory/root/usr/lib/chromium/chromium-headless-shell" "$@"
END
chmod +x "$directory/chromium"
