//! The memory limits of Linux's control groups, which are how containers set theirs.

use std::fs::read_to_string;
use std::path::Path;

/// Where one version of the interface keeps its figures.
struct Interface {
    /// The folder of the root group, under the mount point.
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The line of `memory.stat` for cached files that the kernel drops first.
    reclaimable: &'static str,
}

const V1: Interface = Interface {
    root: "memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: "total_inactive_file ",
};

/// Past `memory.max` a process is killed. Past `memory.high` it is slowed until it all but stops.
const V2: Interface = Interface {
    root: "",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: "inactive_file ",
};

impl Interface {
    /// `None` if the group in `folder` has no limit.
    fn room(&self, folder: &Path) -> Option<u64> {
        let limit = self.limits.iter().filter_map(|file| number(&folder.join(file), "")).min()?;
        let usage = number(&folder.join(self.usage), "")?;
        let reclaimable = number(&folder.join("memory.stat"), self.reclaimable).unwrap_or(0);
        Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
    }
}

/// The number after `key` at the start of a line. The word `max` is none.
fn number(file: &Path, key: &str) -> Option<u64> {
    let text = read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
}

/// The least room in any group that holds the process. `membership` is the text of `/proc/self/cgroup`.
pub(super) fn least_room(mount: &Path, membership: &str) -> Option<u64> {
    let rooms = membership.lines().filter_map(|line| {
        let (_, rest) = line.split_once(':')?;
        let (controllers, group) = rest.split_once(':')?;
        let interface = match controllers {
            "" => V2,
            _ if controllers.split(',').any(|name| name == "memory") => V1,
            _ => return None,
        };
        let root = mount.join(interface.root);
        let enclosing = Path::new(group.trim_start_matches('/')).ancestors();
        enclosing.filter_map(|group| interface.room(&root.join(group))).min()
    });
    rooms.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(mount: &Path, file: &str, text: &str) {
        let path = mount.join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    #[test]
    fn the_tightest_enclosing_control_group_sets_the_room() {
        let mount = tempfile::tempdir().unwrap();
        let mount = mount.path();
        write(mount, "pod/memory.max", "1000\n");
        write(mount, "pod/memory.current", "700\n");
        write(mount, "pod/memory.stat", "anon 500\ninactive_file 200\n");
        write(mount, "pod/job/memory.max", "max\n");
        write(mount, "pod/job/memory.current", "100\n");
        write(mount, "memory/memory.limit_in_bytes", "900\n");
        write(mount, "memory/memory.usage_in_bytes", "600\n");
        assert_eq!(least_room(mount, "0::/pod/job\n"), Some(500));
        assert_eq!(least_room(mount, "5:cpu:/\n4:memory:/hidden\n"), Some(300));
        assert_eq!(least_room(mount, "0::/\n"), None);
    }

    #[test]
    fn the_lower_of_memory_high_and_memory_max_is_the_limit() {
        let mount = tempfile::tempdir().unwrap();
        let mount = mount.path();
        write(mount, "slice/memory.current", "100\n");
        let cases = [
            ("600", "max", Some(500)),
            ("600", "900", Some(500)),
            ("900", "400", Some(300)),
            ("max", "400", Some(300)),
            ("50", "max", Some(0)),
            ("max", "max", None),
        ];
        for (high, max, room) in cases {
            write(mount, "slice/memory.high", &format!("{high}\n"));
            write(mount, "slice/memory.max", &format!("{max}\n"));
            assert_eq!(least_room(mount, "0::/slice/job\n"), room, "high {high}, max {max}");
        }
    }
}
