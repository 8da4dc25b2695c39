// What the browser keeps for this server. It may have storage turned off, or be out of room.

function store(getStorage) {
  const key = (name) => `inspan-${name} ${document.baseURI}`;
  return {
    load(name) {
      try {
        return JSON.parse(getStorage().getItem(key(name)));
      } catch {
        return null;
      }
    },
    /** Says whether it worked. */
    save(name, value) {
      try {
        getStorage().setItem(key(name), JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const forTab = store(() => sessionStorage);
export const forGood = store(() => localStorage);
